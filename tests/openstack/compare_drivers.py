# SPDX-License-Identifier: Apache-2.0
"""Tempest's compute API tests with nova's own driver, and with MemLego's: make test-tempest"""

import json
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from tests.openstack import images, tempest_runner
from tests.openstack.cloud import cloud as clouds
from tests.openstack.rig import Rig

RESULTS = Path(__file__).parents[2] / "build/tempest"
MODULES = (
    *("admin.test_live_migration", "admin.test_migrations", "admin.test_server_diagnostics"),
    *("images.test_images", "servers.test_create_server", "servers.test_delete_server"),
    *("servers.test_multiple_create", "servers.test_server_actions", "servers.test_server_group"),
    "servers.test_server_rescue",
)
PATTERN = rf"^tempest\.api\.compute\.({'|'.join(map(re.escape, MODULES))})"
# Every brick that adds a device.
KEYS = {"min_mb": 128, "swap_mb": 32, "burst_mb": 128, "cache_mb": 16, "pipe": "true"}
# It copies the flavor's keys but not its swap disk, and MemLego refuses swap_mb without one.
WITHOUT_SWAP = "test_resize_server_revert_deleted_flavor"


def regressions(stock, ours):
    """A test whose class has failed to set up is not among the results at all."""
    passed = {name for name, (status, _) in ours.items() if status == "success"}
    return sorted(
        name for name, (status, _) in stock.items() if status == "success" and name not in passed
    )


def _run(image, directory, keys, pattern):
    with Rig({"tiny": image}) as rig:
        flavors = [rig.flavor(ram_mb, 64, **keys) for ram_mb in (192, 256)]
        return tempest_runner.run(rig, directory, flavors, pattern, 3, True)


def main(pattern=PATTERN):
    shutil.rmtree(RESULTS, ignore_errors=True)
    tiny, results = Future(), {}
    tiny.set_result(images.tiny())
    with clouds.running(full=True) as cloud:
        cloud.join()
        cloud.make_roomy()
        for driver, keys in (("stock", {}), ("memlego", KEYS)):
            cloud.set_up(bool(keys), bool(keys))
            run = _run(tiny, RESULTS / driver, keys, f"^(?!.*{WITHOUT_SWAP}).*?(?:{pattern})")
            if pattern == PATTERN or WITHOUT_SWAP in pattern:
                others = {key: value for key, value in keys.items() if key != "swap_mb"}
                run |= _run(tiny, RESULTS / f"{driver}-without-swap", others, WITHOUT_SWAP)
            results[driver] = run
            (RESULTS / "results.json").write_text(json.dumps(results, indent=1))
            print(driver, dict(Counter(status for status, _ in run.values())), flush=True)
    stock, ours = results.values()
    for name, (status, why) in sorted(stock.items()):
        if status != "success":
            print(f"With nova's own driver, {status}: {name}: {why.strip().splitlines()[-1:]}")
    for name in (lost := regressions(stock, ours)):
        print(f"FAILED only with MemLego: {name}\n{ours.get(name, ('', 'It did not run.'))[1]}")
    assert any(status == "success" for status, _ in stock.values()), (
        f"nothing passed: see {RESULTS}"
    )
    return bool(lost)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
