# SPDX-License-Identifier: Apache-2.0
"""What a brick is to the host. docs/contributor/adding-a-brick.md has an example."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, cast

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import GuestBrick
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Loop
from memlego_plugin.host.channel.protocol import Incoming
from memlego_plugin.policy import model
from memlego_plugin.spec import Spec

G = TypeVar("G", bound=GuestBrick)
Status = Mapping[str, Any]


@dataclass
class Plan:
    """One decision, as the bricks pass it on."""

    now: float
    views: tuple[model.Guest, ...] = ()
    """The guests whose size can change just now."""
    sizes_mb: dict[str, int] = field(default_factory=dict)
    """What each of those is heading for."""


@dataclass(frozen=True)
class Metric:
    name: str
    """Without "memlego_". One that begins with "guest_" has a series for each running guest."""
    meaning: str
    read: Callable[[Status], float | Mapping[str, float] | None]
    """From the status, with the host's or the guest's own fields at its top."""
    is_counter: bool = False
    label: str = ""
    """With one, `read` gives a figure for each value of that label."""

    @classmethod
    def of_size(cls, name: str, key: str, meaning: str) -> "Metric":
        """For a field in MiB."""
        return cls(f"{name}_bytes", meaning, lambda status: status[key] and status[key] << 20)


class Brick(abc.ABC, Generic[G]):
    """One for the host."""

    name: ClassVar[str]
    per_guest: type[G]
    is_required: ClassVar[bool] = False
    """No other brick works for a guest without this one."""
    receives: ClassVar[type[Incoming] | None] = None
    """The message that its side in the guest sends."""
    metrics: ClassVar[Sequence[Metric]] = ()

    def __init__(self, host: HostState) -> None:
        self.host = host

    @abc.abstractmethod
    def wanted(self, spec: Spec) -> bool: ...

    def attach(self, guest: Guest) -> G:
        return self.per_guest(self.host, guest)

    def of(self, guest: Guest) -> G:
        return cast(G, guest.bricks[self.name])

    def unavailable(self) -> str | None:
        """Why this host cannot offer it."""

    def loops(self) -> Sequence[Loop]:
        """Each is run for as long as the agent is, and started again if it fails."""
        return ()

    def decide(self, plan: Plan) -> None:
        """Before the pool is split, from the first brick to the last."""

    def follow(self, plan: Plan) -> None:
        """After the pool is split, from the last brick to the first."""

    def add_status(self, status: dict[str, Any]) -> None:
        """What it has to say beyond each guest's fields."""
