# SPDX-License-Identifier: Apache-2.0
"""What the journal says of a period: the guests' use, and the settings that would have served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memlego_plugin.conf import Settings
from memlego_plugin.errors import NotFoundError
from memlego_plugin.policy import sizing
from memlego_plugin.telemetry.journal.reader import reading

_MOST_POINTS = 400


@dataclass(frozen=True)
class Advice:
    report: dict[str, Any]
    """As 'memlego report --json' prints it."""
    step: int
    """How many minutes a point of a plot stands for."""
    used_mb: Mapping[int, int]
    """The most that all guests used together, by the first minute of each step."""
    peaks_mb: Mapping[str, Mapping[int, int]]
    """The same for each guest, by UUID, if that was asked for."""


def from_journal(
    settings: Settings,
    since: float,
    until: float,
    present: Sequence[Mapping[str, Any]],
    with_peaks: bool = False,
) -> Advice:
    """`present` are the guests of the agent's status, as the journal has no ceilings."""
    with reading(settings.journal, since, until) as journal:
        usages = dict(sorted(journal.usages().items(), key=lambda item: item[0].name))
        if not usages:
            raise NotFoundError(
                "no guest is on record in that period: "
                "let the agent run beside some, or give an earlier --since"
            )
        advice = {
            who: sizing.advise_guest(usage.ram_mb, usage.minutes_at, settings.tuning)
            for who, usage in usages.items()
        }
        moments = journal.moments({who: each.floor_mb for who, each in advice.items()})
        step = 1 + (moments[-1].minute - moments[0].minute) // _MOST_POINTS
        peaks = journal.peaks(step) if with_peaks else {}
    ceilings = [guest["ceilings"] for guest in present if guest.get("ceilings")]
    ceiling_mb = max((each["swap_mb"] + each["burst_mb"] for each in ceilings), default=0)
    host = sizing.advise_host(
        moments, [*advice.values()], settings.overhead_mb, settings.tuning, ceiling_mb
    )
    report = {
        "since": moments[0].minute * 60,
        "until": min(until, moments[-1].minute * 60 + 60),
        "minutes": len(moments),
        "preset": settings.preset,
        "host": {"name": settings.host_name, "budget_mb": settings.budget_mb, **vars(host)},
        "guests": [
            {
                **vars(who),
                **vars(advice[who]),
                "min_mb": usage.min_mb,
                "minutes": sum(usage.minutes_at.values()),
                "is_guess": usage.is_guess,
            }
            for who, usage in usages.items()
        ],
    }
    used_mb: dict[int, int] = {}
    for moment in moments:
        minute = moment.minute // step * step
        used_mb[minute] = max(used_mb.get(minute, 0), moment.used_mb)
    return Advice(report, step, used_mb, {who.uuid: each for who, each in peaks.items()})
