# SPDX-License-Identifier: Apache-2.0
import pytest

from memlego_plugin.errors import NoRoomError
from memlego_plugin.policy.admission import Capacity, Commitment, check_backstop, check_budget

GUESTS = [Commitment(1024, 256), Commitment(512, 128), Commitment(300, None)]
NEEDED_MB = (256 + 128) + 300 + (1024 - 256) + 100 + 3 * 50


def test_the_rule_admits_to_the_last_mib():
    check_budget(Capacity(NEEDED_MB, 100, 50, None), GUESTS)
    with pytest.raises(NoRoomError) as refusal:
        check_budget(Capacity(NEEDED_MB - 1, 100, 50, None), GUESTS)
    assert str(refusal.value) == (
        "a budget of 1701 MiB is too small for floors 384 + unmanaged guests 300 + room to boot "
        "768 + pool 100 + QEMU overhead 150: raise budget_mb to 1702, "
        "or lower the floors or the pool's size"
    )


def test_the_backstop_must_cover_every_gap_unless_the_operator_opts_out():
    check_backstop(Capacity(9999, 0, 0, 768 + 384), GUESTS)
    check_backstop(Capacity(9999, 0, 0, None), GUESTS)
    with pytest.raises(NoRoomError, match=r"add 152 MiB of swap.*require_swap = false"):
        check_backstop(Capacity(9999, 0, 0, 1000), GUESTS)
