# SPDX-License-Identifier: Apache-2.0
"""Something that has happened to a guest or to the host."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    at: float
    kind: str
    text: str
    inputs: Mapping[str, object]
