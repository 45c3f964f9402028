# SPDX-License-Identifier: Apache-2.0
"""A benchmark's raw runs, and the figures made from them."""

from dataclasses import dataclass, field
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table


@dataclass
class Results:
    budget_mb: int
    runs: list[dict] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)

    def add(self, work, arm, per_second, held_mb, **details):
        run = {"work": work, "arm": arm, "per_second": round(per_second, 1), "held_mb": held_mb}
        self.runs.append(run | details)
        print(f"  {work}, {arm}: {per_second:,.0f} a second in {held_mb} MiB", flush=True)

    def rates(self, work, arm):
        return [run["per_second"] for run in self.runs if (run["work"], run["arm"]) == (work, arm)]

    def held_mb(self, arm):
        return max(run["held_mb"] for run in self.runs if run["arm"] == arm)

    def void_arms(self):
        return sorted({run["arm"] for run in self.runs if run["held_mb"] > self.budget_mb})

    def compare(self, figure, work, arm, baselines, target=None):
        """The arm's median over that of the best baseline. None if any went over budget."""
        best = max(median(self.rates(work, baseline)) for baseline in baselines)
        void = {arm, *baselines} & set(self.void_arms())
        self.figures[figure] = None if void else round(median(self.rates(work, arm)) / best, 3)
        if target:
            self.targets[figure] = target

    def to_json(self):
        return {**vars(self), "void_arms": self.void_arms()}

    def show(self):
        arms = Table(
            "work", "arm", "median/s", "lowest", "highest", "held MiB", box=box.SIMPLE_HEAD
        )
        for work, arm in dict.fromkeys((run["work"], run["arm"]) for run in self.runs):
            rates = self.rates(work, arm)
            spread = (f"{rate:,.0f}" for rate in (median(rates), min(rates), max(rates)))
            arms.add_row(work, arm, *spread, f"{self.held_mb(arm)} of {self.budget_mb}")
        figures = Table("figure", "measured", "target", box=box.SIMPLE_HEAD)
        for name, value in self.figures.items():
            target = self.targets.get(name)
            met = "met" if value and target and value >= target else "MISSED"
            goal = f">= {target:g}: {met}" if target else "report"
            figures.add_row(name, "void: over budget" if value is None else f"{value:g}", goal)
        Console(width=100).print(arms, figures)
