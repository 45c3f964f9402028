# SPDX-License-Identifier: Apache-2.0
"""The example that holds a key while it calls libcurl and zlib, plain and protected."""

from pathlib import Path
from statistics import median

from memlego_plugin.sandbox.meter import Meter
from tests import storage
from tests.bench import turns
from tests.bench.results import Results
from tests.guards import building
from tests.guest.rig import Rig

BUDGET_MB = 400
ROUNDS = 11
ARMS = "plain", "protected"
# Debian's licence texts have 1.5 to 35 KB. The other file has a few bytes.
WORKS = {
    "documents": ("/usr/share/common-licenses/*", 40),
    "tiny files": ("/etc/debian_version", 2000),
}
CALLS = {
    "small": "call_us",
    "large": "call_with_4k_frame_us",
    "sensitive": "sensitive_function_us",
    "getppid": "getppid_us",
}
# Both at once on the one vCPU, which interleaves them far more finely than the machine's speed
# drifts. Each counts its own CPU time, in the kernel too.
_RACE = """
for round in $(seq {times}); do for file in {files}; do echo file://$file; done; done >/run/urls
set -- $(cat /run/urls); TIMEFORMAT='%3U %3S'
for arm in {order}; do
    (time /run/seal-$arm /run/key "$@" >/run/tags-$arm) 2>/run/time-$arm &
done
wait
cmp /run/tags-plain /run/tags-protected
wc -l </run/tags-plain; cat /run/time-plain /run/time-protected
"""


def build(directory):
    examples, here = building.installed() / "share/memlego/examples", Path(__file__).parent
    static = building.installed() / "lib/libmemlego-vault.a"
    directory.mkdir()
    for name, stem in (("seal", examples / "seal"), ("calls", here / "vault_calls")):
        for arm, listing in zip(ARMS, (None, stem.with_suffix(".list")), strict=True):
            words = stem.with_suffix(".c"), static, "-Wl,--as-needed", "-lcurl", "-lz"
            building.clang(directory / f"{name}-{arm}", "-O2", *words, listing=listing)
    return directory


def run(scratch, accel, kernel):
    results, setup = Results(BUDGET_MB), turns.Setup("vault", "ram_mb=320")
    programs = build(scratch / "programs")
    with turns.running([setup], BUDGET_MB, scratch, accel, kernel) as sandboxes:
        rig = Rig(sandboxes[setup].paths.root)
        storage.plug(rig, "g", "vdc", storage.programs("libcurl4") / "disk.raw")
        storage.mount_programs(rig, "g", "vdc")
        building.deliver(rig, "g", programs, f"{storage.PROGRAMS}/run")
        rig.run("g", f"modprobe memlego_vault; head -c 16 /dev/urandom >{storage.PROGRAMS}/run/key")

        def measured(script):
            with Meter(rig, period_s=1) as meter:
                words = rig.run("g", f"chroot {storage.PROGRAMS} bash -e <<'END'\n{script}\nEND")
            return meter.peak_mb, *map(float, words.split())

        for work, (files, times) in WORKS.items():
            for turn in range(ROUNDS):
                order = " ".join(ARMS[:: (-1) ** turn])
                held_mb, count, *seconds = measured(
                    _RACE.format(times=times, files=files, order=order)
                )
                for arm, cpu_s in zip(ARMS, (sum(seconds[:2]), sum(seconds[2:])), strict=True):
                    results.add(work, arm, count / cpu_s, held_mb)
        for kind, arm in turns.shuffled([(kind, arm) for kind in CALLS for arm in ARMS], 7):
            held_mb, us = measured(f"/run/calls-{arm} {kind}")
            results.record(kind, arm, held_mb, us=us)

    results.figure("program_overhead", overhead(results, "documents"), ARMS, at_most=0.05)
    results.figure("tiny_files_overhead", overhead(results, "tiny files"), ARMS)
    for kind, figure in CALLS.items():
        results.figure(figure, median(results.values(kind, "protected", "us")), ARMS)
    return results


def overhead(results, work):
    """Round by round, as the machine's speed drifts."""
    pairs = zip(*(results.rates(work, arm) for arm in ARMS), strict=True)
    return median(plain / protected for plain, protected in pairs) - 1
