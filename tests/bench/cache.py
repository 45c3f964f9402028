# SPDX-License-Identifier: Apache-2.0
"""fio and pgbench on three times a guest's RAM, with more memory spent in each of several ways."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from memlego_plugin import tools
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests import lending, storage
from tests.bench import hands
from tests.bench.results import Results
from tests.guest.rig import Rig

RAM_MB, DATA_MB, MORE_MB = 256, 768, 816
BUDGET_MB = RAM_MB + MORE_MB + 96
# With one, pgbench itself takes the CPU that the server needs.
VCPUS = 2
BACK_MB = 256
THROTTLED_IOPS = 500
ROUNDS = 5
FIO_S, PGBENCH_S = 2, 6
PGBENCH_SCALE = 51
_DEEP = "--ioengine=libaio --iodepth=8"
_IN_GUEST = f"chroot {storage.PROGRAMS}"
_PG = "setpriv --reuid=postgres --regid=postgres --clear-groups /usr/lib/postgresql/15/bin"
_PG_OPTIONS = "-k /tmp -c listen_addresses= -c shared_buffers=64MB -c jit=off -c autovacuum=off"


@dataclass(frozen=True)
class Arm:
    name: str
    keys: str
    pool_mb: int = 0
    cache_mode: str = "none"


CACHE = Arm("cache", f"ram_mb={RAM_MB},min_mb={RAM_MB},cache_mb={MORE_MB}", MORE_MB)
DISK = Arm("disk", f"ram_mb={RAM_MB}")
RAM = Arm("more RAM", f"ram_mb={RAM_MB + MORE_MB}")
HOST = Arm("host's page cache", f"ram_mb={RAM_MB}", cache_mode="writeback")
ARMS = CACHE, DISK, RAM, HOST
# The lender's memory is in the budget too, beside its relay's.
REMOTE_DATA_MB, LOCAL_MB = 512, 16
REMOTE = Arm("remote", f"ram_mb={RAM_MB},min_mb={RAM_MB},cache_mb={LOCAL_MB}", LOCAL_MB)
DELAYS_MS = 1, 10


class Guest:
    def __init__(self, arm, rig):
        self.arm, self.rig = arm, rig
        self._target = self._file = self.disk = self.lender = None

    def use(self, target, source):
        """This disk from now on, and nothing of the last one in any cache."""
        if self._target:
            self.rig.virsh("detach-disk", "g", self._target, "--persistent")
            self._file.unlink()
        self._target = target
        self._file = storage.plug(self.rig, "g", target, source, cache_mode=self.arm.cache_mode)
        tools.run("sync", self._file)
        tools.run("dd", f"if={self._file}", "iflag=nocache", "count=0")
        self.disk = storage.device(self.rig, "g", target)
        self.rig.run("g", f"echo none >/sys/block/{self.disk[5:]}/queue/scheduler")
        if self.arm in (CACHE, REMOTE):
            self.cache(True)

    def cache(self, is_on):
        self.rig.cli("domain", "set", "g", f"--cache-disks={self._target * is_on}")
        self.rig.until_guest(
            "g", lambda now: now["cache"]["disks"] == bool(now["cache_mb"]) == is_on
        )

    def throttle(self, iops):
        self.rig.virsh("blkdeviotune", "g", self._target, f"--total-iops-sec={iops}", "--live")

    def held_mb(self, meter):
        cached = int(tools.run("fincore", "--bytes", "--noheadings", "--output=RES", self._file))
        return meter.peak_mb + (cached >> 20) + (self.lender.held_mb() if self.lender else 0)

    def fio_job(self, options):
        command = f"{_IN_GUEST} fio --name=j --output-format=json --invalidate=0 --randrepeat=0"
        output = self.rig.run("g", f"{command} {options}", timeout_s=900)
        return json.loads(output[output.index("{") :])["jobs"][0]

    def fio(self, options, direction="read"):
        return self.fio_job(f"--gtod_reduce=1 {options}")[direction]["iops"]

    def warm(self, what):
        """Once through in random pieces, and again while the cache is still growing."""
        for _ in range(4 if self.arm is CACHE else self.arm is not DISK):
            self.fio(f"{what} --rw=randread --bs=64k --direct={int(self.arm is not RAM)}")
            if self.arm is CACHE and self.rig.guest("g")["cache"]["stored_mb"] >= 0.995 * DATA_MB:
                return

    def pgbench(self):
        options = f"-h /tmp -n -S -M prepared -c 4 -j {VCPUS} -T {PGBENCH_S} --random-seed=time"
        output = self.rig.run("g", f"{_IN_GUEST} {_PG}/pgbench {options} postgres 2>&1")
        return float(output.split("tps = ")[1].split()[0])


def _measure(results, guests, work, action, rounds=ROUNDS):
    for turn in range(rounds):
        for guest in guests[:: (-1) ** turn]:
            with Meter(guest.rig, 1) as meter:
                rate = action(guest)
            results.add(work, guest.arm.name, rate, guest.held_mb(meter))


def _timed_fio(options, direction="read"):
    timed = f"--time_based --runtime={FIO_S} --ramp_time=200ms"
    return lambda guest: guest.fio(f"--filename={guest.disk} {timed} {options}", direction)


def _run_fio(results, guests, scratch):
    for guest in guests:
        guest.use("vdd", scratch / "noise")
        # A disk that nobody has open loses its page cache.
        guest.rig.run("g", f"sleep 9999 <{guest.disk} >/dev/null 2>&1 &")
        guest.warm(f"--filename={guest.disk}")
    random = "--rw=randread --bs=4k --norandommap"
    _measure(results, guests, "random", _timed_fio(f"{random} --direct=1"))
    _measure(results, guests, "buffered", _timed_fio(random), rounds=3)
    for guest in guests:
        guest.throttle(THROTTLED_IOPS)
    _measure(results, guests, "buffered, throttled", _timed_fio(random), rounds=3)
    for guest in guests:
        guest.throttle(0)
    _take_back(results, *(guest for guest in guests if guest.arm in (CACHE, RAM)))
    _run_uncached_work(results, guests[0])
    for guest in guests:
        guest.rig.run("g", "pkill -x sleep")


def _run_uncached_work(results, guest):
    """One guest and disk, with the cache on it or off: copies of a file differ twofold here."""
    works = {
        "sequential": _timed_fio("--rw=read --bs=1M --direct=1"),
        "write": _timed_fio("--rw=randwrite --bs=4k --norandommap --direct=1", "write"),
    }
    for turn in range(3 * ROUNDS):
        for arm in (CACHE, DISK)[:: (-1) ** turn]:
            guest.cache(arm is CACHE)
            # A write to an empty cache has nothing to look up.
            guest.fio(f"--filename={guest.disk} --rw=randread --bs=64k --direct=1 --io_size=32M")
            for work, action in works.items():
                with Meter(guest.rig, 1) as meter:
                    rate = action(guest)
                results.add(work, arm.name, rate, guest.held_mb(meter))


def _take_back(results, cached, ballooned):
    """From a full cache by a smaller pool, and from a full page cache by the balloon."""
    rig = cached.rig
    window = rig.window(rig.uuid("g"))
    for _ in range(3):
        left_mb = int(rig.backed_mb("g")) - BACK_MB
        rig.write_pool_size(left_mb)
        began = time.monotonic()
        rig.reload()
        hands.until(lambda mb=left_mb: window.stat().st_blocks >> 11 <= mb, 0.002)
        results.record("take back", CACHE.name, 0, ms=round(1000 * (time.monotonic() - began)))
        rig.resize_pool(MORE_MB)
        cached.warm(f"--filename={cached.disk}")

        with hands.handle(ballooned.rig, "g") as handle:
            began = time.monotonic()
            hands.set_sizes({"g": handle}, {"g": RAM_MB + MORE_MB - BACK_MB})
            results.record("take back", RAM.name, 0, ms=round(1000 * (time.monotonic() - began)))
            hands.set_sizes({"g": handle}, {"g": RAM_MB + MORE_MB})
        ballooned.warm(f"--filename={ballooned.disk}")


def _make_database(programs, scratch):
    """On this machine, which is far quicker."""
    (data := scratch / "database").mkdir()
    script = f"""
        mount --bind "$1" "$0/mnt/data"; mount --rbind /dev "$0/dev"; mount -t tmpfs none "$0/tmp"
        mount -t tmpfs none "$0/dev/shm"
        chroot "$0" install -d -o postgres -m 700 /mnt/data/pg
        chroot "$0" {_PG}/initdb -D /mnt/data/pg
        chroot "$0" {_PG}/pg_ctl -D /mnt/data/pg -l /tmp/log -o '{_PG_OPTIONS}' start
        chroot "$0" {_PG}/pgbench -h /tmp -i -I dtGvp -s {PGBENCH_SCALE} postgres
        chroot "$0" {_PG}/pg_ctl -D /mnt/data/pg stop
    """
    apart = "unshare", "--mount", "--pid", "--ipc", "--fork"
    tools.run(*apart, "sh", "-ec", script, programs / "root", data)
    tools.run(
        "mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", data, scratch / "pg", "2G"
    )
    return scratch / "pg"


def _run_pgbench(results, guests, database):
    for guest in guests:
        guest.use("vde", database)
        guest.rig.run("g", f"mount -o noatime {guest.disk} {storage.PROGRAMS}/mnt/data")
        guest.warm("--opendir=/mnt/data/pg/base/5 --file_service_type=sequential --readonly")
        start = f"pg_ctl -D /mnt/data/pg -l /tmp/log -o '{_PG_OPTIONS}' start"
        guest.rig.run("g", f"{_IN_GUEST} {_PG}/{start}")
        guest.pgbench()
    _measure(results, guests, "pgbench", Guest.pgbench, rounds=3)
    for guest in guests:
        guest.throttle(THROTTLED_IOPS)
    _measure(results, guests, "pgbench, throttled", Guest.pgbench)


def _run_remote(results, remote, plain, scratch):
    """The window holds a thirty-second of the data. Delays are added to each round trip."""

    def state():
        return remote.rig.guest("g")["remote_cache"]

    def warm():
        once = f"--filename={remote.disk} {reads} --bs=32k"
        remote.rig.until(
            lambda: remote.fio(once) and state().get("stored_mb", 0) >= 0.99 * REMOTE_DATA_MB, 900
        )

    reads, guests = f"--rw=randread --direct=1 --size={REMOTE_DATA_MB}M", [remote, plain]
    random = f"{reads} --bs=4k --norandommap"
    remote.lender = lending.Lender(remote.rig, MORE_MB, borrow_ratio=MORE_MB // LOCAL_MB)
    for guest in guests:
        guest.use("vdf", scratch / "noise")
        guest.throttle(THROTTLED_IOPS)
    warm()
    _measure(results, guests, "remote", _timed_fio(random))
    _measure(results, guests, "remote, 8 deep", _timed_fio(f"{random} {_DEEP}"), rounds=3)
    with remote.rig.stopped(remote.lender.server):
        job = remote.fio_job(f"--filename={remote.disk} {random} --time_based --runtime=1")
    results.record("frozen lender", REMOTE.name, 0, ms=job["read"]["lat_ns"]["max"] // 10**6)
    remote.lender.delay(0)
    warm()
    for ms in DELAYS_MS:
        remote.lender.delay(ms)
        _measure(results, guests, f"remote, {ms} ms", _timed_fio(random), rounds=3)


def _start(stack, directory, arm, accel, kernel, programs):
    guest = Guest(arm, Rig(directory))
    stack.callback(guest.rig.down)
    keys = f"g:{arm.keys},vcpus={VCPUS},kernel={kernel}"
    up(guest.rig, Plan.checked(BUDGET_MB, arm.pool_mb, [keys]), accel)
    storage.plug(guest.rig, "g", "vdc", programs / "disk.raw")
    storage.mount_programs(guest.rig, "g", "vdc")
    return guest


def run(scratch, accel, kernel):
    results, programs = Results(BUDGET_MB), storage.programs("fio", "postgresql-15")
    database = _make_database(programs, scratch)
    tools.run("dd", "if=/dev/urandom", f"of={scratch / 'noise'}", "bs=1M", f"count={DATA_MB}")
    for arms in ((REMOTE, DISK), ARMS):
        with ExitStack() as stack:
            guests = [
                _start(stack, scratch / str(number), arm, accel, kernel, programs)
                for number, arm in enumerate(arms)
            ]
            if arms is ARMS:
                _run_fio(results, guests, scratch)
                _run_pgbench(results, guests, database)
            else:
                _run_remote(results, *guests, scratch)

    results.compare("remote_vs_disk", "remote", REMOTE.name, [DISK.name], 3)
    results.compare("remote_deep_vs_disk", "remote, 8 deep", REMOTE.name, [DISK.name])
    for ms in DELAYS_MS:
        results.compare(f"remote_{ms}ms_vs_disk", f"remote, {ms} ms", REMOTE.name, [DISK.name])
    (frozen_ms,) = results.values("frozen lender", REMOTE.name, "ms")
    results.figure("frozen_lender_ms", frozen_ms, [REMOTE.name], at_most=1000)
    for figure, work, target in (
        ("random_vs_disk", "random", 5),
        ("pgbench_vs_disk", "pgbench, throttled", 4),
        ("sequential_vs_disk", "sequential", 0.95),
        ("write_vs_disk", "write", 0.95),
    ):
        results.compare(figure, work, CACHE.name, [DISK.name], target)
    for figure, arm in (("take_back_ms", CACHE), ("balloon_ms", RAM)):
        results.figure(figure, median(results.values("take back", arm.name, "ms")), [arm.name])
    return results
