# SPDX-License-Identifier: Apache-2.0
"""What a sandbox is asked to be, checked before anything is made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from typing_extensions import Self

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.conf.options import DEFAULT_GROUP_MB, DEFAULT_OVERHEAD_MB
from memlego_plugin.errors import InvalidError, suggest
from memlego_plugin.host import procfs
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment, Load
from memlego_plugin.sandbox.kernels import DEBUG, OTHER_SUITES, SERIES
from memlego_plugin.spec.group import parse_name
from memlego_plugin.spec.model import KEYS, Spec, parse_disks
from memlego_plugin.spec.values import clean, parse_keys, parse_number, parse_switch

ACCELERATORS = ("auto", "kvm", "tcg")
MOST_GUESTS = 200
LEAST_RAM_MB = 128
HOST_OWN_MB = 640
"""What an emulated host has beside its budget, for its kernel, libvirtd and the agent."""
KVM_OVERHEAD_MB = 32
"""A QEMU under KVM holds no translated code."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,31}")
GUEST_KEYS = (
    "ram_mb",
    *KEYS,
    "swap_disk_mb",
    "swap_disk_in_ram",
    "kernel",
    "vcpus",
    "autodeflate",
    "daemon",
    "psi",
    "trust_group",
    "machine",
    "cache_disks",
)
_KERNELS = (*SERIES, *OTHER_SUITES, DEBUG)
_MACHINES = ("pc", "q35")


@dataclass(frozen=True)
class GuestPlan:
    name: str
    ram_mb: int
    spec: Spec | None
    swap_disk_mb: int
    swap_disk_in_ram: bool
    kernel: str | None
    """None for the distribution's own."""
    vcpus: int
    autodeflate: bool
    daemon: bool
    psi: bool = True
    trust_group: str | None = None
    machine: str = "pc"
    cache_disks: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read NAME:KEY=VALUE,..."""
        name, _, settings = clean(text).partition(":")
        name = name.strip()
        if not _NAME.fullmatch(name):
            raise InvalidError(
                f"{name[:80]!r} is not a guest's name: write NAME:ram_mb=N,... with a NAME of "
                "up to 32 letters, digits, dots, dashes and underscores"
            )
        try:
            return cls._parse_settings(name, settings)
        except InvalidError as error:
            raise InvalidError(f"guest {name}: {error}") from None

    @classmethod
    def _parse_settings(cls, name: str, settings: str) -> Self:
        items = [item.partition("=") for item in settings.split(",") if item.strip()]
        for key, equals, _ in items:
            if not equals:
                raise InvalidError(f"{key[:80]!r} has no value: write KEY=VALUE")
        keys = parse_keys(((key, value) for key, _, value in items), GUEST_KEYS)
        if "ram_mb" not in keys:
            raise InvalidError("ram_mb is missing: give the guest's RAM in MiB")
        machine = clean(keys.get("machine", "pc")).lower()
        if machine not in _MACHINES:
            raise InvalidError(f"machine={machine[:80]!r} is not offered: {suggest('', _MACHINES)}")
        kernel = clean(keys["kernel"]).lower() if "kernel" in keys else None
        if kernel is not None and kernel not in _KERNELS:
            raise InvalidError(f"kernel={kernel[:80]!r} is not offered: {suggest('', _KERNELS)}")
        spec_keys = [(key, value) for key, value in keys.items() if key in KEYS]
        guest = cls(
            name=name,
            ram_mb=parse_number("ram_mb", keys["ram_mb"], least=LEAST_RAM_MB),
            spec=Spec.parse(spec_keys) if spec_keys else None,
            swap_disk_mb=parse_number("swap_disk_mb", keys.get("swap_disk_mb", "0"), most=1 << 20),
            swap_disk_in_ram=parse_switch("swap_disk_in_ram", keys.get("swap_disk_in_ram", "no")),
            kernel=kernel,
            vcpus=parse_number("vcpus", keys.get("vcpus", "1"), 1, 64),
            autodeflate=parse_switch("autodeflate", keys.get("autodeflate", "on")),
            daemon=parse_switch("daemon", keys.get("daemon", "on")),
            psi=parse_switch("psi", keys.get("psi", "on")),
            trust_group=parse_name("trust_group", keys.get("trust_group", "")),
            machine=machine,
            cache_disks=parse_disks("cache_disks", keys.get("cache_disks", "")),
        )
        if guest.trust_group and not (guest.spec and guest.spec.pipe):
            missing = "pipe=true" if guest.spec else "min_mb=N and pipe=true"
            raise InvalidError(f"trust_group={guest.trust_group!r} needs {missing}: add that")
        if guest.cache_disks and not (guest.spec and guest.spec.cache_mb):
            raise InvalidError("cache_disks needs min_mb=N and cache_mb=N: add those")
        if guest.spec:
            guest.spec.check_ram(guest.ram_mb)
            guest.spec.check_swap_disk(guest.swap_disk_mb, f"add swap_disk_mb={guest.spec.swap_mb}")
        return guest


@dataclass(frozen=True)
class Plan:
    budget_mb: int
    pool_mb: int
    guest_texts: tuple[str, ...]
    """As --guest takes them."""
    host_swap_mb: int = 0
    """With any, the host is an emulated one."""

    @classmethod
    def checked(
        cls, budget_mb: int, pool_mb: int, guest_texts: Sequence[str], host_swap_mb: int = 0
    ) -> Self:
        plan = cls(budget_mb, pool_mb, tuple(guest_texts), host_swap_mb)
        guests = plan.guests
        if not 1 <= len(guests) <= MOST_GUESTS:
            raise InvalidError(f"{len(guests)} guests: give --guest from 1 to {MOST_GUESTS} times")
        names = [guest.name.lower() for guest in guests]
        for guest in guests:
            if names.count(guest.name.lower()) > 1:
                raise InvalidError(f"two guests are called {guest.name!r}: rename one")
            if guest.swap_disk_in_ram and host_swap_mb:
                raise InvalidError(
                    f"guest {guest.name}: swap_disk_in_ram does not work with --host-swap-mb: "
                    "leave one of them out"
                )
            for key in ("swap_mb", "burst_mb", "cache_mb"):
                if (size_mb := getattr(guest.spec, key, 0)) and pool_mb < CHUNK_MB:
                    raise InvalidError(
                        f"guest {guest.name}: {key}={size_mb} needs a pool, and "
                        f"--pool-mb is {pool_mb}: raise it"
                    )
        groups = {guest.trust_group for guest in guests if guest.trust_group}
        regions_mb = DEFAULT_GROUP_MB * max(
            len(groups), any(g.spec and g.spec.pipe for g in guests)
        )
        if pool_mb < regions_mb:
            raise InvalidError(
                f"each trust group takes {DEFAULT_GROUP_MB} MiB of the pool, and --pool-mb is "
                f"{pool_mb}: use {regions_mb} or more"
            )
        plan._check_room()
        return plan

    def _check_room(self) -> None:
        most_mb = procfs.ram_mb() - HOST_OWN_MB * bool(self.host_swap_mb)
        if self.budget_mb > most_mb:
            raise InvalidError(
                f"--budget-mb {self.budget_mb} is more than this machine has: "
                f"use less than {most_mb}"
            )
        load = Load().plus(
            Commitment(g.ram_mb, g.spec.min_mb if g.spec else None) for g in self.guests
        )
        if 0 < self.host_swap_mb < load.gaps_mb:
            raise InvalidError(
                f"--host-swap-mb {self.host_swap_mb} does not cover the guests' RAM above their "
                f"floors: use {load.gaps_mb} or more"
            )
        sizes = self.budget_mb, self.pool_mb, self.overhead_mb
        admission.check_budget(Capacity(*sizes, None, pages=bool(self.host_swap_mb)), load)

    @property
    def overhead_mb(self) -> int:
        return KVM_OVERHEAD_MB if self.host_swap_mb else DEFAULT_OVERHEAD_MB

    @property
    def guests(self) -> list[GuestPlan]:
        return [GuestPlan.parse(text) for text in self.guest_texts]

    def extends(self, earlier: "Plan") -> bool:
        """Whether it is the same but for guests added at the end."""
        is_same_host = replace(self, guest_texts=()) == replace(earlier, guest_texts=())
        return is_same_host and self.guests[: len(earlier.guests)] == earlier.guests
