# SPDX-License-Identifier: Apache-2.0
"""A benchmark's raw runs, and the figures made from them."""

import math
from dataclasses import dataclass, field
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

_NOT_MEASURES = ("work", "arm", "held_mb", "budget_mb")


def percentile(values, percent):
    """By the nearest rank, so the 99th of fewer than a hundred is the worst."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


@dataclass
class Results:
    budget_mb: int
    """For runs that name none of their own."""
    runs: list[dict] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    """Targets for figures that should be low."""
    spreads: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and the highest that a figure was in any one round."""

    def add(self, work, arm, per_second, held_mb, **details):
        self.record(work, arm, held_mb, per_second=round(per_second, 1), **details)

    def record(self, work, arm, held_mb, **measures):
        run = {"work": work, "arm": arm, "held_mb": held_mb, "budget_mb": self.budget_mb}
        self.runs.append(run | measures)
        shown = ", ".join(f"{name} {measures[name]:,.9g}" for name in _numbers(measures))
        print(f"  {work}, {arm}: {shown} in {held_mb} MiB", flush=True)

    def select(self, work, arm):
        return [run for run in self.runs if (run["work"], run["arm"]) == (work, arm)]

    def values(self, work, arm, measure):
        return [run[measure] for run in self.select(work, arm) if run.get(measure) is not None]

    def rates(self, work, arm):
        return self.values(work, arm, "per_second")

    def void_arms(self):
        return sorted({run["arm"] for run in self.runs if run["held_mb"] > run["budget_mb"]})

    def figure(self, name, value, arms, at_least=None, at_most=None, rounds=()):
        """None if any of the arms that it comes from went over budget."""
        self.figures[name] = None if set(arms) & set(self.void_arms()) else round(value, 3)
        if rounds:
            self.spreads[name] = round(min(rounds), 3), round(max(rounds), 3)
        if at_least:
            self.targets[name] = at_least
        if at_most:
            self.limits[name] = at_most

    def compare(self, figure, work, arm, baselines, target=None):
        """The arm's median over that of the best baseline."""
        best = max(median(self.rates(work, baseline)) for baseline in baselines)
        self.figure(figure, median(self.rates(work, arm)) / best, [arm, *baselines], target)

    def to_json(self):
        return {**vars(self), "void_arms": self.void_arms()}

    def show(self):
        headings = "work", "arm", "measure", "median", "lowest", "highest", "held MiB"
        arms = Table(*headings, box=box.SIMPLE_HEAD)
        for work, arm in dict.fromkeys((run["work"], run["arm"]) for run in self.runs):
            runs = self.select(work, arm)
            fullest = max(runs, key=lambda run: run["held_mb"] - run["budget_mb"])
            held = f"{fullest['held_mb']} of {fullest['budget_mb']}"
            for measure in dict.fromkeys(name for run in runs for name in _numbers(run)):
                values = self.values(work, arm, measure)
                spread = (f"{round(pick(values), 3):,.7g}" for pick in (median, min, max))
                arms.add_row(work, arm, measure, *spread, held)
        figures = Table("figure", "measured", "target", box=box.SIMPLE_HEAD)
        for name in self.figures:
            figures.add_row(name, self.shown(name), self.verdict(name))
        Console(width=130).print(arms, figures)

    def shown(self, name):
        value = self.figures[name]
        spread = " ({:g} to {:g})".format(*self.spreads[name]) if name in self.spreads else ""
        return ("void: over budget" if value is None else f"{value:g}") + spread

    def verdict(self, name):
        value = self.figures[name]
        if name in self.targets:
            goal, met = f">= {self.targets[name]:g}", value and value >= self.targets[name]
        elif name in self.limits:
            goal, met = (
                f"<= {self.limits[name]:g}",
                value is not None and value <= self.limits[name],
            )
        else:
            return "report"
        return f"{goal}: {'met' if met else 'MISSED'}"


def _numbers(run):
    return [k for k, v in run.items() if k not in _NOT_MEASURES and isinstance(v, int | float)]
