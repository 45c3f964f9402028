# SPDX-License-Identifier: Apache-2.0
"""A guest's settings: parsed and checked once, for every caller."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from typing_extensions import Self

from memlego_plugin.chunks import CHUNK_MB, MAX_CHUNKS
from memlego_plugin.enums import StrEnum
from memlego_plugin.errors import InvalidError, suggest
from memlego_plugin.spec.group import Group
from memlego_plugin.spec.values import clean, parse_keys, parse_number, parse_switch

KEYS = ("min_mb", "shares", "swap_mb", "burst_mb", "cache_mb", "pipe")
BRICKS = ("balloon", "demand", "burst", "swap", "cache", "pipe")
DEFAULT_SHARES = 1000
MAX_SHARES = 1_000_000
LEAST_FLOOR_MB = 32
MAX_SWAP_MB = MAX_CHUNKS * CHUNK_MB
BURST_UNIT_MB = 128  # a memory block of Linux on x86-64
MAX_BURST_MB = 256 << 10
DISK_KINDS = ("all", "ephemeral", "volumes")

_DISK = re.compile(r"[sv]d[a-z]{1,3}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_DISKS = 32


def parse_disks(key: str, text: str) -> tuple[str, ...]:
    """A list of disks to cache, by whatever names `host.libvirt.disk_xml` knows them."""
    names = tuple(dict.fromkeys(re.findall(r"[^,+\s]+", clean(text).lower().replace("/dev/", ""))))
    for name in names:
        if name not in DISK_KINDS and not _DISK.fullmatch(name):
            raise InvalidError(
                f"{key} has {name[:80]!r}, which is no whole disk's name like vdb, and no "
                f"volume's ID: {suggest(name, DISK_KINDS)}"
            )
    if len(names) > _MOST_DISKS:
        raise InvalidError(f"{key} names {len(names)} disks: name {_MOST_DISKS} at most, or 'all'")
    return names


class GuestAgent(StrEnum):
    """How the guest's side comes to be in the guest."""

    INSTALL = "install"
    PREINSTALLED = "preinstalled"
    NONE = "none"

    @classmethod
    def parse(cls, key: str, text: str) -> Self:
        try:
            return cls(clean(text).lower())
        except ValueError:
            fix = suggest(clean(text), [agent.value for agent in cls])
            raise InvalidError(f"{key}={text[:80]!r} is not known: {fix}") from None


@dataclass(frozen=True)
class Spec:
    min_mb: int
    shares: int = DEFAULT_SHARES
    swap_mb: int = 0
    agent: GuestAgent = GuestAgent.INSTALL
    """The tenant's choice, and so no flavor key."""
    burst_mb: int = 0
    demand: bool = True
    """The tenant's choice too."""
    pipe: bool = False
    """The operator's consent to a group."""
    group: Group | None = None
    """The tenant's."""
    networks: tuple[tuple[str, str], ...] = ()
    """Each NIC's MAC address and neutron network, if the group is a project's."""
    cache_mb: int = 0
    cache_disks: tuple[str, ...] = ()
    """The tenant's choice."""

    @classmethod
    def parse(cls, pairs: Iterable[tuple[str, str]]) -> Self:
        """Read flavor keys, without their prefix."""
        keys = parse_keys(pairs, KEYS)
        if "min_mb" not in keys:
            raise InvalidError("min_mb is missing: give the guest's floor in MiB")
        spec = cls(
            min_mb=parse_number("min_mb", keys["min_mb"], least=LEAST_FLOOR_MB),
            shares=parse_number("shares", keys.get("shares", str(DEFAULT_SHARES)), 1, MAX_SHARES),
            swap_mb=parse_number("swap_mb", keys.get("swap_mb", "0"), most=MAX_SWAP_MB),
            burst_mb=parse_number("burst_mb", keys.get("burst_mb", "0"), most=MAX_BURST_MB),
            pipe=parse_switch("pipe", keys.get("pipe", "false")),
            cache_mb=parse_number("cache_mb", keys.get("cache_mb", "0"), most=MAX_SWAP_MB),
        )
        if over_mb := spec.burst_mb % BURST_UNIT_MB:
            below_mb = spec.burst_mb - over_mb
            raise InvalidError(
                f"burst_mb={spec.burst_mb} is not a multiple of {BURST_UNIT_MB}: "
                f"use {below_mb} or {below_mb + BURST_UNIT_MB}"
            )
        for key, size_mb in (("swap_mb", spec.swap_mb), ("cache_mb", spec.cache_mb)):
            if 0 < size_mb < CHUNK_MB:
                raise InvalidError(
                    f"{key}={size_mb} is less than one chunk: use 0, or {CHUNK_MB} or more"
                )
        if spec.swap_mb + spec.cache_mb > MAX_SWAP_MB:
            raise InvalidError(
                f"swap_mb={spec.swap_mb} and cache_mb={spec.cache_mb} do not fit in one window: "
                f"keep their sum to {MAX_SWAP_MB}"
            )
        return spec

    @classmethod
    def adopted(cls, min_mb: int) -> Self:
        """For an instance whose owner has not asked for MemLego, and gets no software of ours."""
        return cls(parse_number("min_mb", str(min_mb), LEAST_FLOOR_MB), agent=GuestAgent.NONE)

    def to_keys(self) -> dict[str, str]:
        keys = {key: str(value).lower() for key, value in vars(self).items() if key in KEYS}
        for key in ("burst_mb", "cache_mb", "pipe"):
            if not getattr(self, key):
                del keys[key]
        return keys

    @property
    def bricks(self) -> tuple[str, ...]:
        """Those that a host must offer. Demand is had where there is any."""
        sized = {"burst": self.burst_mb, "swap": self.swap_mb, "cache": self.cache_mb}
        wanted = {"balloon": True, **sized, "pipe": self.pipe}
        return tuple(brick for brick, on in wanted.items() if on)

    @property
    def member_of(self) -> Group | None:
        """It takes both consents."""
        return self.group if self.pipe else None

    @property
    def has_demand(self) -> bool:
        return self.demand and self.agent is not GuestAgent.NONE

    @property
    def swap_chunks(self) -> int:
        return self.swap_mb // CHUNK_MB

    @property
    def cache_chunks(self) -> int:
        return self.cache_mb // CHUNK_MB

    def cache_chunks_in(self, window_chunks: int) -> int:
        """Swap has the rest of a window, and no less than its ceiling."""
        return max(0, min(self.cache_chunks, window_chunks - self.swap_chunks))

    @property
    def uses_pool(self) -> bool:
        return bool(self.window_mb or self.burst_mb or self.member_of)

    @property
    def window_mb(self) -> int:
        """A PCI BAR's size is a power of two. Zero means no window."""
        count = self.swap_chunks + self.cache_chunks
        return CHUNK_MB << (count - 1).bit_length() if count else 0

    def check_ram(self, ram_mb: int) -> None:
        if self.min_mb > ram_mb:
            raise InvalidError(
                f"min_mb={self.min_mb} is above the guest's RAM: use {ram_mb} or less"
            )

    def check_swap_disk(self, disk_mb: int, how_to_add: str) -> None:
        if self.swap_mb and not disk_mb:
            raise InvalidError(f"swap_mb={self.swap_mb} needs a swap disk behind it: {how_to_add}")
        if self.swap_mb > disk_mb:
            raise InvalidError(
                f"swap_mb={self.swap_mb} is more than the swap disk holds: use {disk_mb} or less"
            )
