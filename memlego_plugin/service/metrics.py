# SPDX-License-Identifier: Apache-2.0
"""The agent's status as Prometheus metrics. docs/operator/monitoring.md lists them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

Status = Mapping[str, Any]

_MB = 1 << 20
# Prometheus keeps "instance" for the host that it scrapes.
_WHO = ("instance_id", "project_id", "domain")
_PRESSURES = ("normal", "warn", "critical")

_HOST_SIZES = {
    "budget": ("budget_mb", "Memory for guests' RAM, the pool and QEMU's overhead."),
    "used": ("used_mb", "The part of the budget that is charged."),
    "promised": ("promised_mb", "The part of the budget that the admission rule needs."),
    "pool_size": ("pool_mb", "The pool's size."),
    "pool_granted": ("pool_granted_mb", "The part of the pool that guests hold."),
    "pool_cache": (
        "pool_cache_mb",
        "The part of that which is cache, and yields to the rest.",
    ),
}
_HOST_FLAGS: dict[str, tuple[Callable[[Status], bool], str]] = {
    "libvirt_up": (lambda host: host["libvirt"] == "up", "Whether libvirt is in reach."),
    "paused": (lambda host: host["paused"], "Whether all sizes are held still."),
    "draining": (lambda host: host["draining"], "Whether the host is being drained."),
    "journal_up": (lambda host: not host["journal_error"], "Whether the journal can be written."),
    "config_last_reload_successful": (
        lambda host: not host["reload_error"],
        "Whether the last SIGHUP was taken up.",
    ),
}
_GUEST_SIZES = {
    "ram": ("ram_mb", "The RAM that the guest was sold."),
    "floor": ("min_mb", "Its floor, if it is managed."),
    "size": ("current_mb", "Its RAM now, without burst."),
    "target": ("target_mb", "The size that it is moving to."),
    "used": ("used_mb", "What it uses, or would if it had the room."),
    "unmet": ("unmet_mb", "What its working set lacks."),
    "burst": ("burst_mb", "Pool memory that it may have plugged as RAM."),
    "swap": ("swap_mb", "Pool memory that it holds as swap."),
    "cache": ("cache_mb", "Pool memory that it holds as disk cache."),
}
_GUEST_TOTALS = {
    "stalled_seconds": ("stalled_s", "Time in which some task of the guest waited for memory."),
    "unmet_seconds": ("unmet_s", "Time in which its working set did not fit."),
    "resizes": ("resizes", "Moves of its balloon or its burst."),
}


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from _of_host(status["host"])
        running = [guest for guest in status["guests"] if guest["state"] in ("running", "paused")]
        yield from _of_guests(running)
        yield from _of_caches([guest for guest in running if guest["cache"]])
        yield from _of_pipes(status["groups"], running)


def serve(address: str, port: int, status: Callable[[], Status]) -> None:
    """In threads of its own, from which it calls `status`."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    prometheus_client.ProcessCollector(registry=registry)
    prometheus_client.start_http_server(port, address, registry)


def _of_host(host: Status) -> Iterator[Metric]:
    facts = ("version", "mode", "preset", "pool_back_end")
    info = GaugeMetricFamily("memlego_agent_info", "How the agent is set up.", labels=facts)
    info.add_metric([host[fact] for fact in facts], 1)
    yield info
    for name, (key, meaning) in _HOST_SIZES.items():
        yield GaugeMetricFamily(f"memlego_{name}_bytes", meaning, host[key] * _MB)
    for name, (read, meaning) in _HOST_FLAGS.items():
        yield GaugeMetricFamily(f"memlego_{name}", meaning, read(host))
    decisions = host["decisions"]
    yield CounterMetricFamily("memlego_decisions", "Runs of the policy.", decisions["count"])
    yield CounterMetricFamily(
        "memlego_decision_cpu_seconds", "What those have cost.", decisions["cpu_s"]
    )


def _of_guests(guests: list[Status]) -> Iterator[Metric]:
    def gauge(
        name: str, meaning: str, read: Callable[[Status], Mapping[str, int]], label: str = ""
    ) -> Metric:
        family = GaugeMetricFamily(f"memlego_guest_{name}", meaning, labels=[*_WHO, label])
        for guest in guests:
            for word, value in read(guest).items():
                family.add_metric([*_who(guest), *[word] * bool(label)], value)
        return family

    def size(key: str) -> Callable[[Status], Mapping[str, int]]:
        return lambda guest: {} if guest[key] is None else {"": guest[key] * _MB}

    for name, (key, meaning) in _GUEST_SIZES.items():
        yield gauge(f"{name}_bytes", meaning, size(key))
    yield gauge("paused", "Whether its size is held still.", lambda g: {"": g["paused"]})
    yield gauge("starved", "Whether donors cannot cover it.", lambda g: {"": g["starved"]})
    yield gauge(
        "confined", "Whether it is held to its share.", lambda g: {"": bool(g["confinement"])}
    )
    yield gauge(
        "pressure",
        "One for the level that it is at.",
        lambda g: {level: g["pressure"] == level for level in _PRESSURES if g["pressure"]},
        label="level",
    )
    yield gauge(
        "brick_up",
        "Whether a brick that it should have works.",
        lambda g: dict.fromkeys(g["bricks"], 1) | dict.fromkeys(g["missing_bricks"], 0),
        label="brick",
    )
    for name, (key, meaning) in _GUEST_TOTALS.items():
        counter = CounterMetricFamily(f"memlego_guest_{name}", meaning, labels=_WHO)
        for guest in guests:
            counter.add_metric(_who(guest), guest["totals"][key])
        yield counter


def _of_caches(guests: list[Status]) -> Iterator[Metric]:
    reads = CounterMetricFamily(
        "memlego_guest_cache_reads", "Reads of its cached disks.", labels=[*_WHO, "result"]
    )
    revoked = CounterMetricFamily(
        "memlego_guest_cache_revoked_bytes", "Cache that the host has taken back.", labels=_WHO
    )
    for guest in guests:
        for result, key in (("hit", "hits"), ("miss", "misses"), ("bypass", "bypassed")):
            reads.add_metric([*_who(guest), result], guest["cache"][key])
        revoked.add_metric(_who(guest), guest["totals"]["cache_revoked_mb"] * _MB)
    yield from (reads, revoked)


def _of_pipes(groups: list[Status], guests: list[Status]) -> Iterator[Metric]:
    members = {member["uuid"]: member for group in groups for member in group["members"]}
    for name, key in (("transmit", "tx_bytes"), ("receive", "rx_bytes")):
        counter = CounterMetricFamily(
            f"memlego_guest_pipe_{name}_bytes", "Piped traffic, by its own word.", labels=_WHO
        )
        for guest in guests:
            if (count := members.get(guest["uuid"], {}).get(key)) is not None:
                counter.add_metric(_who(guest), count)
        yield counter


def _who(guest: Status) -> list[str]:
    return [guest["uuid"], guest["project"] or "", guest["name"]]
