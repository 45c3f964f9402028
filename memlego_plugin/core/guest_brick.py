# SPDX-License-Identifier: Apache-2.0
"""What a brick is to one guest. A brick overrides only the hooks that it needs."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memlego_plugin.core.run import Run
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Offer, Report
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.policy.pool import Request
from memlego_plugin.spec import Spec

if TYPE_CHECKING:
    from memlego_plugin.core.guest import Guest
    from memlego_plugin.core.state import HostState


@dataclass(frozen=True)
class SpecEdit:
    old: Spec
    """For a guest that had none, one that asks for nothing."""
    new: Spec
    definition: str
    options: Mapping[str, str | None]
    """What the operator gave beside the keys."""


class GuestBrick:
    """Lasts until the guest's present or next QEMU has ended."""

    def __init__(self, host: "HostState", guest: "Guest") -> None:
        self.host = host
        self.guest = guest

    def on_message(self, message: Any, now: float) -> None:
        """It is of the type that the brick `receives`, and untrusted."""

    def send(self, channel: Channel, now: float) -> None:
        """Tell the daemon what is due. `Guest.wake_link` has this called soon."""

    def on_disconnect(self) -> None:
        """The daemon has gone, and the next one knows nothing."""

    def on_reboot(self) -> None:
        self.on_disconnect()

    async def before_poll(self, run: Run) -> None:
        """For a managed guest that is running."""

    async def after_poll(self, run: Run, domain: Domain) -> None:
        """For a managed guest that has a QEMU."""

    async def reconcile(self, has_changed: bool) -> None:
        """Take a step towards its spec. For any guest that no operation is at work on."""

    def is_settled(self) -> bool:
        """Whether the three hooks above have nothing to do. On a full host they are then rare."""
        return True

    def quiesced(self) -> AbstractAsyncContextManager[None]:
        """Goes round a save or a migration, from the last brick inwards. It may refuse."""
        return nullcontext()

    def detach(self) -> None:
        """Its QEMU has ended, or the guest has been drained."""

    async def check_spec(self, edit: SpecEdit) -> None:
        """Raise InvalidError for an edit that could not work here."""

    def leftover(self) -> str | None:
        """What a drain still waits for."""

    def misbehaviour(self, now: float) -> Iterable[tuple[str, str]]:
        """The reason and the detail of each alert."""
        return ()

    def inactive_reason(self, run: Run, now: float) -> str | None:
        """For an admitted, running guest that wants the brick, on a host that offers it."""

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        """Its fields in the guest's status."""
        return {}


class PoolUser(GuestBrick):
    """One that takes part in the pool's split. Sizes are in chunks."""

    limit: int | None = None
    """None until a split has counted it in."""

    def pool_request(self, now: float) -> Request | None:
        """None while what it holds can be neither raised nor lowered."""

    def held_chunks(self) -> int:
        raise NotImplementedError

    def owed_mb(self, run: Run) -> int:
        """What the guest keeps although it was told to give it back."""
        raise NotImplementedError

    def set_limit(self, limit: int) -> None:
        self.limit = limit

    def on_pool_freed(self) -> None:
        """Another user has made way."""


class WindowUser(PoolUser):
    """One whose chunks are in the guest's window. `loops.grants` has the protocol."""

    is_short = False
    """Of what it may have."""

    def set_limit(self, limit: int) -> None:
        if limit != self.limit:
            self.limit = limit
            self.guest.wake_link()

    def on_pool_freed(self) -> None:
        if self.is_short:
            self.guest.wake_link()

    def amend(self, offer: Offer) -> Offer:
        """Add its terms."""
        raise NotImplementedError

    async def grow(self, report: Report) -> int:
        """Take chunks towards its limit. Returns the set that the next offer is to name."""
        raise NotImplementedError

    def on_release(self, chunks: int) -> None:
        """The guest has given back some of the `chunks` that this user held."""

    def revokes(self) -> bool:
        """Whether the guest may claim chunks that were taken from it unasked."""
        return False

    def unsure_chunks(self) -> int:
        """The set of those, or more, for as long as the guest may not know."""
        return 0
