# SPDX-License-Identifier: Apache-2.0
"""From a flavor's extra specs and an image's properties to a spec. No OpenStack is imported."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from memlego_plugin.errors import InvalidError, suggest
from memlego_plugin.spec.group import parse_name
from memlego_plugin.spec.model import KEYS, GuestAgent, Spec, parse_disks
from memlego_plugin.spec.values import clean, parse_keys

PREFIX = "memlego:"
FLOOR_CLASS = "CUSTOM_MEMLEGO_FLOOR_MB"
FLOOR_KEY = f"resources:{FLOOR_CLASS}"
TRAIT_PREFIX = "CUSTOM_MEMLEGO_"
GROUP_KEY = "memlego_trust_group"
IMAGE_KEYS = ("memlego_agent", "memlego_disable", "memlego_cache_disks", GROUP_KEY)
OPTIONAL_BRICKS = ("demand", "burst", "swap", "cache", "pipe")

# These are ours even with no prefix at all.
_UNMISTAKABLE = tuple(key for key in KEYS if key.endswith("_mb"))
# Enough for a slip or two, and not for a plain "memlego", as an aggregate's key may be.
_LIKENESS = 0.85
_ON = "1|t|true|on|y|yes"  # as oslo.utils reads a switch
_COUNT = "0*[1-9][0-9]*"
# Patterns of a key and of its value, and what they ask for.
_PINS_MEMORY = (
    ("hw[:_]mem_page_size", "(?!(small|4|4k|4kb|4kib)$).+", "huge pages"),
    ("hw[:_]locked_memory|hw:cpu_realtime", _ON, "locked memory"),
    ("hw[:_]mem_encryption", _ON, "encrypted memory"),
    ("resources[^:]*:MEM_ENCRYPTION_CONTEXT", _COUNT, "encrypted memory"),
    ("pci_passthrough:alias|accel:device_profile", ".+", "PCI passthrough"),
    ("resources[^:]*:VGPU", _COUNT, "a virtual GPU"),
    ("hw:pmem", ".+", "persistent memory"),
)
_NUMA = (
    "hw:numa_nodes=.+|hw:mem_page_size=.+|hw:cpu_policy=(dedicated|mixed)|resources:PCPU=0*[1-9].*"
)


@dataclass(frozen=True)
class Flavor:
    ram_mb: int
    swap_disk_mb: int
    extra_specs: Mapping[str, str]

    def own_keys(self) -> Iterator[tuple[str, str]]:
        """MemLego's keys, without their prefix."""
        for key, value in self.extra_specs.items():
            prefix, colon, name = key.partition(":")
            if clean(prefix).lower() + colon == PREFIX:
                yield name, value

    @property
    def managed(self) -> bool:
        return any(_spelling(key) == "min_mb" for key, _ in self.own_keys())

    def misspelt_keys(self) -> Iterator[str]:
        """For each key that seems meant for MemLego and is ignored, a message with the fix."""
        meant = {_letters(PREFIX + name): name for name in KEYS}
        for key in self.extra_specs:
            prefix, colon, name = key.partition(":")
            if clean(prefix).lower() + colon == PREFIX and (
                self.managed or _spelling(name) in KEYS
            ):
                continue
            letters = _letters(PREFIX + key if _spelling(key) in _UNMISTAKABLE else key)
            if _spelling(key) in IMAGE_KEYS:
                yield f"the key {key[:80]!r} does nothing in a flavor: set it on an image"
            elif close := difflib.get_close_matches(letters, meant, n=1, cutoff=_LIKENESS):
                yield f"the key {key[:80]!r} does nothing: rename it {PREFIX}{meant[close[0]]}"

    def ceiling(self) -> Spec | None:
        """The most that an instance may have, or None if the flavor is an ordinary one."""
        if not self.managed:
            return None
        spec = Spec.parse(self.own_keys())
        spec.check_ram(self.ram_mb)
        spec.check_swap_disk(self.swap_disk_mb, "create the flavor with --swap")
        check_movable(self.extra_specs)
        return spec

    @property
    def has_numa(self) -> bool:
        """Whether nova binds its instances to NUMA nodes. An image can ask for that too."""
        return any(re.fullmatch(_NUMA, "=".join(pair)) for pair in self.extra_specs.items())

    def check_new(self, has_numa: bool) -> None:
        """More is asked of a flavor for a boot or a resize than of one that an instance has."""
        for key, _ in self.own_keys():
            if _spelling(key) not in KEYS:
                fix = suggest(PREFIX + key, [PREFIX + known for known in KEYS])
                raise InvalidError(f"the flavor has the unknown key {PREFIX + key[:80]!r}: {fix}")
        if has_numa and (ceiling := self.ceiling()) and ceiling.burst_mb:
            raise InvalidError(
                f"burst_mb={ceiling.burst_mb} could overfill the NUMA node that the instance is "
                "bound to: use burst_mb=0, or neither CPU pinning nor a NUMA topology"
            )


def check_movable(settings: Mapping[str, str]) -> None:
    """Refuse extra specs or image properties that tie a guest's memory down."""
    for key, value in settings.items():
        for keys, values, what in _PINS_MEMORY:
            if re.fullmatch(keys, key) and re.fullmatch(values, clean(value), re.IGNORECASE):
                raise InvalidError(
                    f"{key}={value[:40]!r} asks for {what}, so a balloon would free nothing: "
                    "remove it, or use a flavor without MemLego"
                )


def resolve(ceiling: Spec, image_properties: Mapping[str, str]) -> Spec:
    """The tenant's choices. They only ever take away."""
    check_movable(image_properties)
    ours = (pair for pair in image_properties.items() if "memlego" in pair[0].lower()[:9])
    keys = parse_keys(ours, IMAGE_KEYS)
    agent = GuestAgent.parse("memlego_agent", keys.get("memlego_agent", GuestAgent.INSTALL))
    disabled = _disabled_bricks(keys.get("memlego_disable", ""))
    if agent is GuestAgent.NONE:
        disabled = {"burst", "swap", "cache", "pipe"}
    cache_mb = 0 if "cache" in disabled else ceiling.cache_mb
    disks = parse_disks("memlego_cache_disks", keys.get("memlego_cache_disks", ""))
    return replace(
        ceiling,
        cache_mb=cache_mb,
        cache_disks=disks if cache_mb else (),
        agent=agent,
        demand="demand" not in disabled,
        burst_mb=0 if "burst" in disabled else ceiling.burst_mb,
        swap_mb=0 if "swap" in disabled else ceiling.swap_mb,
        pipe=ceiling.pipe and "pipe" not in disabled,
    )


def group_name(metadata: Mapping[str, str], image_properties: Mapping[str, str]) -> str | None:
    """The server's word counts over the image's, even if it is empty."""
    for source in (metadata, image_properties):
        if keys := parse_keys(((k, v) for k, v in source.items() if is_group_key(k)), [GROUP_KEY]):
            return parse_name(GROUP_KEY, keys[GROUP_KEY])
    return None


def is_group_key(key: str) -> bool:
    return _spelling(key) == GROUP_KEY


def trait(brick: str) -> str:
    return TRAIT_PREFIX + brick.upper()


def extra_specs(spec: Spec) -> dict[str, str]:
    """All that a flavor needs: its own keys, and those that Placement reads."""
    return {
        **{PREFIX + key: value for key, value in spec.to_keys().items()},
        FLOOR_KEY: str(spec.min_mb),
        **{f"trait:{trait(brick)}": "required" for brick in spec.bricks},
    }


def is_ours(key: str) -> bool:
    """Whether `extra_specs` could have written this key, in any spelling."""
    ours = (PREFIX, FLOOR_KEY.lower(), f"trait:{TRAIT_PREFIX}".lower())
    return clean(key).lower().startswith(ours)


def _spelling(key: str) -> str:
    return clean(key).lower().replace("-", "_")


def _letters(key: str) -> str:
    return re.sub("[^a-z]", "", key.lower())


def _disabled_bricks(text: str) -> set[str]:
    bricks = set(re.findall(r"[^,\s]+", clean(text).lower()))
    if "balloon" in bricks:
        raise InvalidError(
            f"memlego_disable={text[:80]!r} names the balloon, which this flavor needs: "
            "leave it out, or use a flavor without MemLego"
        )
    for brick in sorted(bricks.difference(OPTIONAL_BRICKS)):
        raise InvalidError(
            f"memlego_disable has the unknown brick {brick[:40]!r}: "
            f"{suggest(brick, OPTIONAL_BRICKS)}"
        )
    return bricks
