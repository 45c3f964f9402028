# SPDX-License-Identifier: Apache-2.0
import re

import pytest

from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError
from memlego_plugin.sandbox.plan import GuestPlan, Plan
from memlego_plugin.spec import Spec


def test_keys_work_as_people_type_them():
    typed = [
        ("\ufeff Min-MB ", " 256\r\n"),
        ("SHARES", "+50"),
        ("pipe", "False"),
        ("burst_mb", "0"),
    ]
    assert Spec.parse(typed) == Spec(min_mb=256, shares=50)


@pytest.mark.parametrize(
    ("swap_mb", "window_mb"), [(0, 0), (2, 2), (5, 4), (96, 128), (256, 256), (258, 512)]
)
def test_the_window_is_the_least_power_of_two_that_holds_the_chunks(swap_mb, window_mb):
    assert Spec(128, swap_mb=swap_mb).window_mb == window_mb


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:ram_mb=256,min_mb=512", "min_mb=512 is above the guest's RAM: use 256 or less"),
        ("a:ram_mb=256,min_mb=128,swap_mb=64", "needs a swap disk behind it: add swap_disk_mb=64"),
        ("a:ram_mb=256,min_mb=128,swap_mb=64,swap_disk_mb=32", "swap_mb=64 is more than the swap"),
        ("a:ram_mb=4G", "ram_mb='4G' has a unit: give MiB as a plain number, 4096"),
        ("a:ram_mb=256,min_mb=0.5 GiB", "a plain number, 512"),
        ("a:ram_mb=256,min_mb=1e3", "min_mb='1e3' is not a whole number"),
        ("a:ram_mb=256,min_mb=1_000", "not a whole number"),
        ("a:ram_mb=256,min_mb=-5", "min_mb=-5 is out of range: use a number from 32 to"),
        ("a:ram_mb=256,min_mb=", "min_mb='' is not a whole number"),
        ("a:ram_mb=256,min_mb=128,shares=0", "shares=0 is out of range"),
        ("a:ram_mb=256,min_mb=128,swap_mb=1", "less than one chunk"),
        ("a:ram_mb=256,minmb=128", "unknown key 'minmb': did you mean 'min_mb'?"),
        ("a:ram_mb=256,min_mb=128,MIN_MB=64", "min_mb is given twice"),
        ("a:ram_mb=256,shares=5", "min_mb is missing"),
        ("a:ram_mb=256,min_mb=128,cache_mb=1", "cache_mb=1 is less than one chunk"),
        ("a:ram_mb=256,min_mb=128,cache_mb=2,cache_disks=vdb1", "'vdb1', which is no whole disk"),
        ("a:ram_mb=256,autodeflate=maybe", "autodeflate='maybe' is not a switch"),
        ("a:ram_mb=256,kernel=5.4", "use one of: 5.10, 6.1, 6.12"),
        ("a:ram_mb=256,big", "'big' has no value"),
        ("a", "ram_mb is missing"),
        ("../a:ram_mb=256", "'../a' is not a guest's name"),
        ("\x1b[2J:ram_mb=256", r"'\x1b[2J' is not a guest's name"),
    ],
)
def test_a_bad_guest_is_refused_with_the_value_and_the_fix(text, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        GuestPlan.parse(text)


def test_a_guest_works_as_people_type_it():
    typed = GuestPlan.parse(" db : RAM_MB = 256 , min-mb=128, Autodeflate=NO,\r\n")
    assert typed == GuestPlan.parse("db:ram_mb=256,min_mb=128,autodeflate=off")


def test_a_plan_is_checked_as_a_whole():
    guest = "a:ram_mb=256,min_mb=128,swap_mb=64,swap_disk_mb=64"
    with pytest.raises(NoRoomError, match="raise budget_mb to 384"):
        Plan.checked(383, 64, [guest])
    with pytest.raises(InvalidError, match="needs a pool"):
        Plan.checked(999, 0, [guest])
    with pytest.raises(InvalidError, match="two guests are called 'a'"):
        Plan.checked(999, 64, [guest, "A:ram_mb=128"])


@pytest.mark.parametrize(
    ("guest", "swap_mb", "message"),
    [
        ("a:ram_mb=512,min_mb=64", 100, "--host-swap-mb 100 does not cover"),
        ("a:ram_mb=128,swap_disk_mb=8,swap_disk_in_ram=on", 100, "leave one of them out"),
        ("a:ram_mb=512,min_mb=64", 0, "room to boot 448"),
    ],
)
def test_a_host_that_could_not_carry_its_guests_is_refused(guest, swap_mb, message):
    with pytest.raises(MemLegoError, match=message):
        Plan.checked(256, 0, [guest], swap_mb)
