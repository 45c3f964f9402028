# SPDX-License-Identifier: Apache-2.0
"""The agent's status as Prometheus metrics. docs/operator/monitoring.md lists them."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector, CollectorRegistry

from memlego_plugin.core.brick import Metric, Status
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.state import HostState
from memlego_plugin.telemetry import status

LOG = logging.getLogger(__name__)

_RETRY_S = 5.0
_SCRAPE_S = 10.0
# Prometheus keeps "instance" for the host that it scrapes.
_IDENTITY = {"instance_id": "uuid", "project_id": "project", "domain": "name"}
_FACTS = ("version", "mode", "preset", "pool_back_end")


def _counter(name: str, field: str, key: str, meaning: str) -> Metric:
    return Metric(name, meaning, lambda status: status[field][key], is_counter=True)


_METRICS = (
    Metric.of_size("budget", "budget_mb", "Memory for guests' RAM, the pool and QEMU's overhead."),
    Metric.of_size("used", "used_mb", "The part of the budget that is charged."),
    Metric.of_size("resident", "resident_mb", "What QEMUs and the pool hold in the host's RAM."),
    Metric.of_size("promised", "promised_mb", "The part that the admission rule needs."),
    Metric.of_size("need", "need_mb", "What the guests need in RAM to run at full speed."),
    Metric("starved", "Whether guests have gone short for a while.", lambda h: h["starved"]),
    Metric.of_size("pool_size", "pool_mb", "The pool's size."),
    Metric.of_size("pool_granted", "pool_granted_mb", "The part of the pool that guests hold."),
    Metric("libvirt_up", "Whether libvirt is in reach.", lambda h: h["libvirt"] == "up"),
    Metric("paused", "Whether all sizes are held still.", lambda h: h["paused"]),
    Metric("draining", "Whether the host is being drained.", lambda h: h["draining"]),
    Metric("journal_up", "Whether the journal can be written.", lambda h: not h["journal_error"]),
    Metric(
        "config_last_reload_successful",
        "Whether the last SIGHUP was taken up.",
        lambda h: not h["reload_error"],
    ),
    _counter("decisions", "decisions", "count", "Runs of the policy."),
    _counter("decision_cpu_seconds", "decisions", "cpu_s", "What those have cost."),
    Metric.of_size("guest_ram", "ram_mb", "The RAM that the guest was sold."),
    Metric.of_size("guest_floor", "min_mb", "Its floor, if it is managed."),
    Metric.of_size("guest_size", "current_mb", "Its RAM now, without burst."),
    Metric.of_size("guest_resident", "resident_mb", "What its QEMU holds in the host's RAM."),
    Metric.of_size("guest_used", "used_mb", "What it uses, or would if it had the room."),
    Metric.of_size("guest_unmet", "unmet_mb", "What its working set lacks."),
    Metric("guest_paused", "Whether its size is held still.", lambda g: g["paused"]),
    Metric("guest_confined", "Whether it is held to its share.", lambda g: bool(g["confinement"])),
    Metric(
        "guest_brick_up",
        "Whether a brick that it should have works.",
        lambda g: dict.fromkeys(g["bricks"], 1) | dict.fromkeys(g["missing_bricks"], 0),
        label="brick",
    ),
    _counter("guest_stalled_seconds", "totals", "stalled_s", "Time in which a task lacked memory."),
    _counter(
        "guest_unmet_seconds", "totals", "unmet_s", "Time in which its working set did not fit."
    ),
    _counter("guest_resizes", "totals", "resizes", "Moves of its balloon or its burst."),
)


class StatusCollector(Collector):
    def __init__(self, host: HostState, fetch: Callable[[], Status]) -> None:
        self._metrics = [*_METRICS, *(metric for brick in host.bricks for metric in brick.metrics)]
        self._fetch = fetch

    def collect(self) -> Iterator[Family]:
        told = self._fetch()
        info = GaugeMetricFamily("memlego_agent_info", "How the agent is set up.", labels=_FACTS)
        info.add_metric([told["host"][fact] for fact in _FACTS], 1)
        yield info
        guests = [{**told, **g} for g in told["guests"] if g["state"] in ("running", "paused")]
        for metric in self._metrics:
            if metric.name.startswith("guest_"):
                yield _family(metric, guests, _IDENTITY)
            else:
                yield _family(metric, [{**told, **told["host"]}], {})


def _family(metric: Metric, subjects: Sequence[Status], identity: Mapping[str, str]) -> Family:
    kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
    family = kind(f"memlego_{metric.name}", metric.meaning, labels=[*identity, metric.label])
    for subject in subjects:
        labels, figures = [subject[key] or "" for key in identity.values()], metric.read(subject)
        if isinstance(figures, Mapping):
            for word, figure in figures.items():
                family.add_metric([*labels, word], figure)
        elif figures is not None:
            family.add_metric(labels, figures)
    return family


async def serve(host: HostState) -> None:
    """Returns once threads of its own are serving, or if no port is set."""
    loop, registry, port = (
        asyncio.get_running_loop(),
        CollectorRegistry(),
        host.settings.metrics_port,
    )

    async def describe() -> Status:
        return status.describe(host)

    def fetch() -> Status:
        return asyncio.run_coroutine_threadsafe(describe(), loop).result(_SCRAPE_S)

    registry.register(StatusCollector(host, fetch))
    prometheus_client.ProcessCollector(registry=registry)
    log_once = LogOnce(LOG, f"No metrics on port {port} (%s): change [metrics] port")
    while port:
        with log_once.trying():
            prometheus_client.start_http_server(port, host.settings.metrics_address, registry)
        host.health.metrics_error = log_once.error
        if not log_once.error:
            return
        await asyncio.sleep(_RETRY_S)
