# SPDX-License-Identifier: Apache-2.0
"""The [memlego] section of nova.conf."""

from oslo_config import cfg

GROUP = "memlego"
OPTIONS: list[cfg.Opt] = [
    cfg.StrOpt(
        "socket",
        default="/run/memlego/agent.sock",
        help="For nova-compute: the local socket of this host's memlego-agent.",
    ),
    cfg.IntOpt(
        "timeout_s",
        default=300,
        min=1,
        help="For nova-compute: how long to wait for an agent that has fallen silent. "
        "One that is making room keeps the call alive.",
    ),
    cfg.FloatOpt(
        "weight_multiplier",
        default=1.0,
        help="For nova-scheduler: how much unused RAM, low pressure and room in the pool count, "
        "beside the other weighers.",
    ),
    cfg.FloatOpt(
        "group_weight",
        default=4.0,
        min=0.0,
        help="For nova-scheduler: what a host gains by running members of the instance's trust "
        "group, before weight_multiplier. The default outweighs nova's spreading by RAM, CPU and "
        "disk together. With 0, groups are not looked up.",
    ),
]


def registered() -> cfg.ConfigOpts:
    cfg.CONF.register_opts(OPTIONS, GROUP)
    return cfg.CONF


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    return [(GROUP, OPTIONS)]
