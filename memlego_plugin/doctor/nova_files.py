# SPDX-License-Identifier: Apache-2.0
"""nova's configuration, read without nova: by oslo.config, from the files that nova reads."""

import socket
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from memlego_plugin.conf.lint import read_sections
from memlego_plugin.errors import InvalidError

# A controller has the first one's files, and a compute the second one's.
_PROGRAMS = ("nova-scheduler", "nova-compute")
_DEVSTACK_FILE = Path("/etc/nova/nova-cpu.conf")
# With nova's defaults. Numbers are text, so that a mistyped one is a finding among the others.
_OPTIONS: dict[str | None, list[cfg.Opt]] = {
    None: [
        cfg.StrOpt("compute_driver"),
        cfg.StrOpt("host", default=socket.gethostname()),
        cfg.StrOpt("ram_allocation_ratio"),
        cfg.StrOpt("initial_ram_allocation_ratio", default="1.0"),
        cfg.StrOpt("reserved_host_memory_mb", default="512"),
        # Only for other values to refer to.
        *map(cfg.StrOpt, ("my_ip", "pybasedir")),
        cfg.StrOpt("state_path", default="$pybasedir"),
        cfg.StrOpt("instances_path", default="$state_path/instances"),
    ],
    "api": [
        cfg.StrOpt("vendordata_jsonfile_path"),
        cfg.ListOpt("vendordata_providers", default=["StaticJSON"]),
    ],
    "filter_scheduler": [
        cfg.MultiStrOpt("available_filters", default=[]),
        cfg.ListOpt("enabled_filters", default=[]),
        cfg.ListOpt("weight_classes", default=[]),
    ],
    "libvirt": [
        cfg.StrOpt("virt_type", default="kvm"),
        cfg.StrOpt("mem_stats_period_seconds", default="10"),
        cfg.StrOpt("file_backed_memory", default="0"),
    ],
    "memlego": [
        cfg.StrOpt("socket", default="/run/memlego/agent.sock"),
        cfg.StrOpt("timeout_s", default="300"),
    ],
}


def read(named: Sequence[Path]) -> cfg.ConfigOpts | None:
    """`named` has files and directories. None if it is empty, and none is in nova's places."""
    files = [str(path) for path in named if not path.is_dir()]
    directories = [str(path) for path in named if path.is_dir()]
    if not named:
        files = _unique([cfg.find_config_files("nova", name) for name in _PROGRAMS])
        files += [str(_DEVSTACK_FILE)] * _DEVSTACK_FILE.exists()
    usual = _unique([cfg.find_config_dirs("nova", name) for name in _PROGRAMS])
    if not files and not directories and not usual:
        return None
    for file in files:
        _check(Path(file))
    for directory in directories or usual:
        for path in Path(directory).glob("*.conf"):
            _check(path)

    nova = cfg.ConfigOpts()
    for group, options in _OPTIONS.items():
        nova.register_opts(options, group)
    flags = [f"--config-{'dir' if path.is_dir() else 'file'}={path}" for path in named]
    defaults = [] if named else files
    nova(flags, default_config_files=defaults, default_config_dirs=usual, use_env=False)
    for group, options in _OPTIONS.items():
        for option in options:
            try:
                # A value is expanded when it is first used.
                getattr(nova[group] if group else nova, option.dest)
            except (cfg.Error, ValueError):
                raise InvalidError(
                    f"cannot expand nova's [{group or 'DEFAULT'}] {option.dest}: "
                    "write the value out in place of $name, or $$ for a $"
                ) from None
    return nova


def _unique(lists: Sequence[Sequence[str]]) -> list[str]:
    return [*dict.fromkeys(name for names in lists for name in names)]


def _check(path: Path) -> None:
    """For what oslo.config would not explain, or would pass over."""
    try:
        sections = read_sections(path)
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}".replace("--config-file", "--nova-conf")) from None
    for name, keys in sections.items():
        if keys and name != "DEFAULT" and name.strip().lower() == "default":
            raise InvalidError(f"{path}: nova ignores all that is under [{name}]: write [DEFAULT]")
