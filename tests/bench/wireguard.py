# SPDX-License-Identifier: Apache-2.0
"""What it costs to encrypt piped traffic, and whether a pipe then still beats virtio-net."""

from memlego_plugin.sandbox import layout
from tests import wireguard
from tests.bench import pipe
from tests.bench.pipe import PIPE, TUNNEL
from tests.bench.results import Results

ROUNDS = 5
NIC = "virtio-net"
LOADS = {"stream": ("stream", 65536, 2), "round_trips": ("echo", 64, 1)}


def run(scratch, accel, kernel):
    results = Results(pipe.BUDGET_MB)
    with pipe.running(scratch, accel, kernel) as sandbox:
        names = pipe.GUESTS[:2]
        wireguard.connect(sandbox, {n: str(layout.guest_address(i)) for i, n in enumerate(names)})
        pair = pipe.Pair(results, sandbox)
        for index in range(ROUNDS):
            for path in (PIPE, NIC)[:: (-1) ** index]:
                pair.become(path)
                for arm in (path, TUNNEL + path):
                    for load in LOADS.values():
                        pair.traffic(arm, *load)
    for name, (kind, size, _) in LOADS.items():
        for other, baseline in (("plain", PIPE), ("virtio", TUNNEL + NIC)):
            results.compare(
                f"wireguard_{name}_vs_{other}", f"{kind} {size}", TUNNEL + PIPE, [baseline]
            )
    return results
