# SPDX-License-Identifier: Apache-2.0
"""The goal memory_relief, which Watcher measures by its number of migrations."""

from typing import Any

from watcher.decision_engine.goal import base
from watcher.decision_engine.goal.efficacy import base as efficacy_base
from watcher.decision_engine.goal.efficacy import indicators

NAME = "memory_relief"
_TITLE = "Memory relief"


class _Migrations(efficacy_base.EfficacySpecification):
    def get_indicators_specifications(self) -> list[Any]:
        return [indicators.InstanceMigrationsCount()]

    def get_global_efficacy_indicator(self, indicators_map: Any = None) -> list[Any]:
        return []


class MemoryRelief(base.Goal):
    """No host's guests need more memory than it has."""

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_display_name(cls) -> str:
        return _TITLE

    @classmethod
    def get_translatable_display_name(cls) -> str:
        return _TITLE

    @classmethod
    def get_efficacy_specification(cls) -> Any:
        return _Migrations()
