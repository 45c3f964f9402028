# SPDX-License-Identifier: Apache-2.0
"""The configuration, checked and frozen, as the rest of the code takes it."""

import configparser
import grp
import ipaddress
import os
import re
import socket
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from oslo_config import cfg

from memlego_plugin.conf import options as known
from memlego_plugin.conf.lint import lint
from memlego_plugin.conf.options import DEFAULT_GROUP_MB, DEFAULTS, GROUPS
from memlego_plugin.errors import InvalidError
from memlego_plugin.host import procfs
from memlego_plugin.policy import lending, presets
from memlego_plugin.policy.model import Split, Tuning

# Some releases import eventlet, which would warn of its own end in every command.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from oslo_log import log

MAX_SOCKET_PATH = 107
_LEAST_MB_PER_S = 256
_MOST_DOORBELL_DIR = MAX_SOCKET_PATH - 37  # a slash and a UUID follow


@dataclass(frozen=True)
class Settings:
    budget_mb: int
    overhead_mb: int
    require_swap: bool
    make_room_timeout_s: int
    state_dir: Path
    pool_mb: int
    pool_dir: Path
    tuning: Tuning
    libvirt_uri: str
    save_dir: Path
    socket: Path
    socket_gid: int | None
    host_name: str
    bundle_dir: Path
    transport_url: str | None = field(repr=False)
    prefetch: bool = True
    group_mb: int = DEFAULT_GROUP_MB
    doorbell_dir: Path = Path("/run/memlego/doorbell")
    observes: bool = False
    tunes_huge_pages: bool = True
    pages_out: bool = True
    preset: str = presets.DEFAULT
    journal_days: int = known.DEFAULT_JOURNAL_DAYS
    journal_mb: int = known.DEFAULT_JOURNAL_MB
    metrics_address: str = "127.0.0.1"
    metrics_port: int = known.DEFAULT_METRICS_PORT
    lend_mb: int = 0
    lend_address: str = ""
    lend_port: int = known.DEFAULT_LEND_PORT
    borrow_ratio: int = 0

    def room_timeout_s(self, size_mb: int) -> int:
        """How long donors have to make that much room."""
        return self.make_room_timeout_s + size_mb // _LEAST_MB_PER_S

    @property
    def journal(self) -> Path:
        return self.state_dir / "journal.sqlite"

    @property
    def ledger_dir(self) -> Path:
        return self.state_dir / "ledger"


def load(
    files: Sequence[Path] = (), argv: Sequence[str] = (), conf: cfg.ConfigOpts | None = None
) -> Settings:
    """Read `files`, or else memlego.conf from the usual places. `argv` has oslo's flags."""
    conf = cfg.ConfigOpts() if conf is None else conf
    log.register_options(conf)
    conf.register_opts(DEFAULTS)
    default_keys = set(conf)
    for group, options in GROUPS.items():
        conf.register_opts(options, group)

    for path in files:
        lint(path, default_keys)
    try:
        flags = [f"--config-file={path}" for path in files]
        conf([*flags, *argv], project="memlego", default_config_dirs=[] if files else None)
        for path in set(files_read(conf)) - set(files):
            lint(path, default_keys)
        return _check(conf)
    except cfg.Error as error:
        raise InvalidError(str(error)) from None


def socket_in(files: Sequence[Path]) -> Path:
    """Where the agent listens, by files that `load` refuses. It may have read them earlier."""
    parser = configparser.ConfigParser(strict=False, allow_no_value=True, interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        parser.read(files or cfg.find_config_files("memlego"), encoding="utf-8-sig")
    return Path(parser.get("api", "socket", fallback="") or known.DEFAULT_SOCKET)


def files_read(conf: cfg.ConfigOpts) -> list[Path]:
    in_dirs = [path for name in conf.config_dirs for path in sorted(Path(name).glob("*.conf"))]
    return [*map(Path, conf.config_file), *in_dirs]


def _check(conf: cfg.ConfigOpts) -> Settings:
    ram_mb = procfs.ram_mb()
    usable_mb = ram_mb - procfs.hugetlb_mb()
    budget_mb = conf.host.budget_mb or usable_mb - conf.host.reserved_mb
    if budget_mb <= 0:
        raise InvalidError(
            f"[host] reserved_mb={conf.host.reserved_mb} leaves nothing of the host's "
            f"{usable_mb} MiB: lower it, or set budget_mb"
        )
    if budget_mb > ram_mb:
        raise InvalidError(
            f"[host] budget_mb={budget_mb} is more than the host has: use less than {ram_mb}"
        )
    if budget_mb <= conf.pool.size_mb + conf.host.overhead_mb:
        raise InvalidError(
            f"a budget of {budget_mb} MiB has no room for a guest beside a pool of "
            f"{conf.pool.size_mb} MiB and QEMU's {conf.host.overhead_mb}: "
            "raise [host] budget_mb, or lower [pool] size_mb"
        )
    if len(os.fsencode(conf.api.socket)) > MAX_SOCKET_PATH:
        raise InvalidError(
            f"[api] socket={conf.api.socket!r} is too long: use {MAX_SOCKET_PATH} bytes or fewer"
        )
    if len(os.fsencode(conf.pool.doorbell_dir)) > _MOST_DOORBELL_DIR:
        raise InvalidError(
            f"[pool] doorbell_dir={conf.pool.doorbell_dir!r} is too long: "
            f"use {_MOST_DOORBELL_DIR} bytes or fewer"
        )
    if (group_mb := conf.pool.group_mb).bit_count() != 1:
        below_mb = 1 << group_mb.bit_length() - 1
        raise InvalidError(
            f"[pool] group_mb={group_mb} is not a power of two: use {below_mb} or {2 * below_mb}"
        )
    if conf.transport_url and not re.match(r"[a-z+]+://", conf.transport_url):
        # The value is not shown, as it has a password in it.
        raise InvalidError(
            "[DEFAULT] transport_url does not start with a scheme in lower case: "
            "write rabbit://USER:PASSWORD@HOST/, as in nova.conf"
        )
    try:
        gid = grp.getgrnam(conf.api.group).gr_gid if conf.api.group else None
    except KeyError:
        raise InvalidError(
            f"[api] group={conf.api.group!r} is not a group here: create it with groupadd"
        ) from None
    _address(conf, "metrics")
    _check_remote_cache(conf)
    return Settings(
        budget_mb=budget_mb,
        overhead_mb=conf.host.overhead_mb,
        require_swap=conf.host.require_swap,
        make_room_timeout_s=conf.host.make_room_timeout_s,
        state_dir=Path(conf.host.state_dir),
        pool_mb=conf.pool.size_mb,
        pool_dir=Path(conf.pool.dir),
        group_mb=group_mb,
        doorbell_dir=Path(conf.pool.doorbell_dir),
        observes=conf.host.mode.lower() == "observe",
        tunes_huge_pages=conf.host.tune_huge_pages,
        pages_out=conf.cold.enabled,
        preset=conf.policy.preset.lower(),
        tuning=_tuning(conf),
        journal_days=conf.journal.days,
        journal_mb=conf.journal.size_mb,
        metrics_address=conf.metrics.address,
        metrics_port=conf.metrics.port,
        lend_mb=conf.remote_cache.lend_mb,
        lend_address=conf.remote_cache.address or "",
        lend_port=conf.remote_cache.port,
        borrow_ratio=conf.remote_cache.borrow_ratio,
        prefetch=conf.policy.prefetch,
        libvirt_uri=conf.libvirt.uri,
        save_dir=Path(conf.libvirt.save_dir),
        socket=Path(conf.api.socket),
        socket_gid=gid,
        host_name=conf.host.name or socket.gethostname(),
        bundle_dir=Path(conf.guest.bundle_dir),
        transport_url=conf.transport_url or None,
    )


def _address(conf: cfg.ConfigOpts, group: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    text = conf[group].address or ""
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        raise InvalidError(
            f"[{group}] address={text[:80]!r} is not an IP address: "
            f"use one like 192.0.2.7 or 2001:db8::7, and give the port in [{group}] port"
        ) from None


def _check_remote_cache(conf: cfg.ConfigOpts) -> None:
    own = conf.remote_cache
    if (own.lend_mb or own.borrow_ratio) and not conf.transport_url:
        raise InvalidError(
            "[remote_cache] is on, but hosts find each other through the message broker: "
            "set [DEFAULT] transport_url"
        )
    if 0 < own.lend_mb < lending.LEAST_MB:
        raise InvalidError(
            f"[remote_cache] lend_mb={own.lend_mb} is too little: use {lending.LEAST_MB} or more"
        )
    if own.lend_mb and _address(conf, "remote_cache").is_unspecified:
        raise InvalidError(
            f"other hosts cannot connect to [remote_cache] address={own.address}: "
            "use this host's own address"
        )


def _tuning(conf: cfg.ConfigOpts) -> Tuning:
    def is_given(name: str) -> bool:
        where = conf.get_location(name, "policy")
        return where is not None and where.location is not cfg.Locations.opt_default

    name = conf.policy.preset.lower()
    plain = filter(is_given, ("dead_band_mb", "hold_off_s", "give_back_s"))
    changes = {key: conf.policy[key] for key in plain}
    levels = [level for level in known.FREE_LEVELS if is_given(f"{level}_percent")]
    changes |= {f"{level}_free": conf.policy[f"{level}_percent"] / 100 for level in levels}
    tuning = replace(presets.PRESETS[name], split=Split(conf.policy.split.lower()), **changes)
    percents = {level: round(getattr(tuning, f"{level}_free") * 100) for level in known.FREE_LEVELS}
    for lower, higher in pairwise(percents):
        if percents[lower] >= percents[higher]:
            raise InvalidError(
                f"with preset {name}, [policy] {lower}_percent={percents[lower]} is not below "
                f"{higher}_percent={percents[higher]}: change one of them"
            )
    if levels:
        return replace(tuning, burst_free=(tuning.cushion_free + tuning.warn_free) / 2)
    return tuning
