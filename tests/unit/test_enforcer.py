# SPDX-License-Identifier: Apache-2.0
"""Who is confined on a host that has been over its budget for long."""

import asyncio
import time
from unittest import mock

import pytest

from memlego_plugin.core.loops import enforcer
from memlego_plugin.host import procfs
from tests.unit.host import define, host_in, start

GIB = 1024
SIZE_MB, EXTRA_MB = 96 * GIB, 900


def soft_limit_mb(tmp_path, own_mb, silent=False):
    """Its QEMU holds EXTRA_MB more than its balloon says, of which `own_mb` are not its guest's."""
    host = host_in(tmp_path, budget_mb=SIZE_MB - GIB)
    guest = start(define(host, "large", 128 * GIB, 32 * GIB), SIZE_MB)
    run, judge = guest.run, enforcer.Enforcer(host)
    run.pid, run.resident_mb = 1, SIZE_MB + EXTRA_MB
    run.grade = enforcer.Grade.SILENT if silent else enforcer.Grade.NORMAL
    figures = {"own_mb": lambda _: own_mb, "swapped_mb": lambda _: 0, "swap_mb": lambda: GIB}
    with mock.patch.multiple(procfs, **figures):
        for seconds in (0, 600, 1200):
            asyncio.run(enforcer.enforce(guest, run, guest.domain, host.settings.overhead_mb))
            judge._judge(time.monotonic() + seconds)
    calls = guest.handle.confine.call_args
    return calls and calls.args[2] - run.standing.share_mb


def test_an_honest_guest_is_not_confined_for_its_qemus_overhead(tmp_path):
    assert soft_limit_mb(tmp_path, own_mb=EXTRA_MB) is None


@pytest.mark.parametrize(("own_mb", "silent"), [(100, False), (EXTRA_MB, True)])
def test_one_that_lies_or_is_silent_is_and_its_limit_allows_for_that_overhead(
    tmp_path, own_mb, silent
):
    assert soft_limit_mb(tmp_path, own_mb, silent) == own_mb + 512
