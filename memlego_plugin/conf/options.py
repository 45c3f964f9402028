# SPDX-License-Identifier: Apache-2.0
"""Every option, for oslo.config and its sample generator."""

from oslo_config import cfg, types

from memlego_plugin.policy import presets
from memlego_plugin.policy.model import Split, Tuning
from memlego_plugin.spec.group import LEAST_REGION_MB, MOST_REGION_MB
from memlego_plugin.spec.values import MAX_MB

DEFAULT_OVERHEAD_MB = 64
DEFAULT_GROUP_MB = 32
DEFAULT_JOURNAL_DAYS = 14
DEFAULT_JOURNAL_MB = 256
DEFAULT_METRICS_PORT = 9753
DEFAULT_LEND_PORT = 9754
DEFAULT_SOCKET = "/run/memlego/agent.sock"
FREE_LEVELS = {
    "critical": "With less of its size free, a guest is served before all others.",
    "cushion": "The part of its size that a donor keeps free.",
    "warn": "With less of its size free, a guest gets memory that others can spare.",
    "comfort": "How much of its size a guest has free once it has been served.",
}
"""In rising order."""

_MODES = [
    ("manage", "Move memory between the guests that have a spec."),
    ("observe", "Change nothing, and only keep the journal for 'memlego report'."),
]
_PRESETS = [
    ("cautious", "Donors keep more, and give it later."),
    ("balanced", "The defaults below."),
    ("dense", "Donors keep less, and give it sooner."),
]
_SPLITS = [
    (Split.EVEN.value, "All give at once, each the same fraction of its slack."),
    (Split.SKEWED.value, "The one with the most slack gives first, so that few are disturbed."),
]

DEFAULTS: list[cfg.Opt] = [
    cfg.StrOpt(
        "transport_url",
        secret=True,
        help="The message broker, as in nova.conf. If unset, the agent talks to no other: there "
        "are no notifications, no --all-hosts, and no live migration of managed instances.",
    ),
]

GROUPS: dict[str, list[cfg.Opt]] = {
    "host": [
        cfg.Opt(
            "mode",
            type=types.String(choices=_MODES, ignore_case=True),
            default="manage",
            help="What the agent does.",
        ),
        cfg.StrOpt(
            "name",
            help="What other agents call this host. Under nova, its [DEFAULT] host. "
            "If unset, the host's own name.",
        ),
        cfg.IntOpt(
            "budget_mb",
            min=1,
            max=MAX_MB,
            help="Memory for the guests' RAM, the pool and each QEMU's overhead. "
            "If unset, the host's RAM less its static huge pages and reserved_mb.",
        ),
        cfg.IntOpt(
            "reserved_mb",
            default=2048,
            min=0,
            max=MAX_MB,
            help="RAM kept for the host itself. Used only if budget_mb is unset.",
        ),
        cfg.IntOpt(
            "overhead_mb",
            default=DEFAULT_OVERHEAD_MB,
            min=0,
            max=MAX_MB,
            help="What each QEMU is expected to hold besides its guest's RAM. "
            "One that holds more is charged what it holds.",
        ),
        cfg.BoolOpt(
            "require_swap",
            default=True,
            help="Admit a guest only if the host's swap covers all the RAM that guests could "
            "take back unasked. Without that swap, the host's kernel may kill a guest.",
        ),
        cfg.IntOpt(
            "make_room_timeout_s",
            default=120,
            min=1,
            max=3600,
            help="How long a guest waits for donors, once it has its turn, and a second more for "
            "each 256 MiB that it needs. After that a start goes ahead over the budget, and a "
            "live migration to this host is refused.",
        ),
        cfg.BoolOpt(
            "tune_huge_pages",
            default=True,
            help="While some guest is managed, keep khugepaged from refilling what balloons free. "
            "The kernel has this setting only for the whole host.",
        ),
        cfg.StrOpt(
            "state_dir",
            default="/var/lib/memlego",
            help="Where the ledger and the journal are kept.",
        ),
    ],
    "pool": [
        cfg.IntOpt(
            "size_mb",
            default=0,
            min=0,
            max=MAX_MB,
            help="The part of the budget that serves as guests' burst, swap, cache and pipes.",
        ),
        cfg.IntOpt(
            "group_mb",
            default=DEFAULT_GROUP_MB,
            min=LEAST_REGION_MB,
            max=MOST_REGION_MB,
            help="The size of each trust group's region: a power of two. A region keeps its size "
            "until its last member has left.",
        ),
        cfg.StrOpt(
            "dir",
            default="/run/memlego/pool",
            help="Where windows are mounted. QEMU's user must be able to reach it.",
        ),
        cfg.StrOpt(
            "doorbell_dir",
            default="/run/memlego/doorbell",
            help="Where the doorbell server listens. QEMU's user must be able to reach it.",
        ),
    ],
    "cold": [
        cfg.BoolOpt(
            "enabled",
            default=True,
            help="Where the host has swap and cgroup v2, page guests' cold memory out to keep the "
            "budget. Otherwise balloons keep the sum of the guests' sizes within it.",
        ),
    ],
    "remote_cache": [
        cfg.IntOpt(
            "lend_mb",
            default=0,
            min=0,
            max=MAX_MB,
            help="The most idle RAM to lend to other hosts' guests, as disk cache. It needs "
            "memcached, an address and transport_url. 0 lends none.",
        ),
        cfg.StrOpt("address", help="This host's IP address, at which the others reach it."),
        cfg.PortOpt("port", default=DEFAULT_LEND_PORT, min=1024, help="The TCP port for that."),
        cfg.IntOpt(
            "borrow_ratio",
            default=0,
            min=0,
            max=64,
            help="How many times its cache_mb each guest of this host may cache on another. "
            "It needs transport_url. 0 borrows none.",
        ),
    ],
    "policy": [
        cfg.Opt(
            "preset",
            type=types.String(choices=_PRESETS, ignore_case=True),
            default=presets.DEFAULT,
            help="Sets each option of this section that the file leaves out.",
        ),
        *(
            cfg.IntOpt(
                f"{level}_percent",
                default=round(getattr(Tuning, f"{level}_free") * 100),
                min=1,
                max=80,
                help=meaning,
            )
            for level, meaning in FREE_LEVELS.items()
        ),
        cfg.IntOpt(
            "dead_band_mb",
            default=Tuning.dead_band_mb,
            min=1,
            max=MAX_MB,
            help="No balloon moves unless some guest would gain this much.",
        ),
        cfg.IntOpt(
            "hold_off_s",
            default=int(Tuning.hold_off_s),
            min=0,
            max=3600,
            help="How long after a guest was last short of memory its demand is not lowered.",
        ),
        cfg.IntOpt(
            "give_back_s",
            default=int(Tuning.give_back_s),
            min=5,
            max=86400,
            help="How long a guest may keep RAM that others need, or chunks beyond its limit, "
            "before it is confined to its share.",
        ),
        cfg.Opt(
            "split",
            type=types.String(choices=_SPLITS, ignore_case=True),
            default=Tuning.split.value,
            help="How donors share what is asked of them.",
        ),
        cfg.BoolOpt(
            "prefetch",
            default=True,
            help="Have a guest that regains RAM swap its pages in ahead of their faults, and have "
            "the host do the same for a guest that returns to its cold memory.",
        ),
    ],
    "journal": [
        cfg.IntOpt(
            "days",
            default=DEFAULT_JOURNAL_DAYS,
            min=0,
            max=366,
            help="How long 'memlego explain' and 'memlego report' can look back. 0 keeps nothing.",
        ),
        cfg.IntOpt(
            "size_mb",
            default=DEFAULT_JOURNAL_MB,
            min=1,
            max=1 << 16,
            help="At this size the oldest part goes early. A guest takes about 1 MiB in 14 days.",
        ),
    ],
    "metrics": [
        cfg.StrOpt(
            "address",
            default="127.0.0.1",
            help="The IP address to serve Prometheus on. Whoever can reach it sees every guest's "
            "name, project and use of memory.",
        ),
        cfg.IntOpt(
            "port", default=DEFAULT_METRICS_PORT, min=0, max=65535, help="0 serves no metrics."
        ),
    ],
    "guest": [
        cfg.StrOpt(
            "bundle_dir",
            default="/var/lib/memlego/bundle",
            help="Where 'memlego bundle build' puts what guests install.",
        ),
    ],
    "libvirt": [
        cfg.StrOpt("uri", default="qemu:///system", help="The libvirt daemon of this host."),
        cfg.StrOpt(
            "save_dir",
            default="/var/lib/libvirt/qemu/save",
            help="Where libvirt writes the images of 'virsh managedsave'.",
        ),
    ],
    "api": [
        cfg.StrOpt("socket", default=DEFAULT_SOCKET, help="The agent's local socket."),
        cfg.StrOpt(
            "group",
            help="A group whose members may use the socket, and so set any domain's spec. "
            "If unset, only the agent's own user may.",
        ),
    ],
}

# What SIGHUP takes up. The sample says so of each.
for _option in (GROUPS["pool"][0], *GROUPS["policy"]):
    _option.mutable = True


def list_opts() -> list[tuple[str | None, list[cfg.Opt]]]:
    return [(None, DEFAULTS), *GROUPS.items()]
