# SPDX-License-Identifier: Apache-2.0
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memlego_plugin.core import admin_state
from memlego_plugin.core.admin_state import AdminState
from memlego_plugin.errors import MemLegoError
from memlego_plugin.policy import admission, drain
from memlego_plugin.policy.admission import Capacity, Commitment

PROMISES = st.builds(
    lambda low, gap: Commitment(low + gap, low), st.integers(32, 999), st.integers(0, 999)
)


def test_those_that_cost_least_go_first_and_the_rest_are_told_what_they_lack():
    promises = {
        "small": Commitment(600, 500),
        "large": Commitment(2000, 500),
        "huge": Commitment(4000, 500),
    }
    plan = drain.plan(Capacity(5300, 100, 0, None), promises, set(promises), pooled={"large"})
    assert (plan.released, plan.short_mb) == (("small",), {"large": 1300, "huge": 1300})


@given(
    st.dictionaries(st.text("abcdef", min_size=1, max_size=1), PROMISES),
    st.integers(0, 2000),
    st.data(),
)
def test_a_drain_leaves_no_promise_uncovered(promises, spare_mb, data):
    host = Capacity(0, 256, 64, None)
    host = replace(host, budget_mb=admission.needed_mb(host, [*promises.values()]) + spare_mb)
    candidates, pooled = ({k for k in promises if data.draw(st.booleans())} for _ in range(2))
    plan = drain.plan(host, promises, candidates, pooled)
    assert {*plan.released, *plan.short_mb} == candidates
    assert all(short_mb > 0 for short_mb in plan.short_mb.values())
    after = [Commitment(p.ram_mb, None) if k in plan.released else p for k, p in promises.items()]
    admission.check_budget(host if pooled - {*plan.released} else replace(host, pool_mb=0), after)


def test_orders_format_1(tmp_path):
    path = tmp_path / "orders.json"
    assert AdminState.read(path) == AdminState()
    text = (
        '{"version": 1, "paused": true, "paused_guests": ["u"], "draining": true, '
        '"released": {"u": {"min_mb": "64"}}, "in_placement": false}'
    )
    admin_state.write(path, text)
    assert AdminState.read(path) == AdminState(True, ["u"], True, {"u": {"min_mb": "64"}})
    assert AdminState.read(path).text() == text
    path.write_text(text[:40])
    assert AdminState.read(path) == AdminState()
    path.write_text('{"version": 2}')
    with pytest.raises(MemLegoError, match="has format 2"):
        AdminState.read(path)


def test_what_a_guest_lacks_is_no_more_than_what_frees_them_all():
    guests = dict.fromkeys(("db", "web"), Commitment(512, 160))
    plan = drain.plan(Capacity(1000, 128, 64, None), guests, set(guests), pooled={"db"})
    assert (plan.released, plan.short_mb) == ((), {"db": 152, "web": 152})
    assert drain.plan(Capacity(1152, 128, 64, None), guests, set(guests), {"db"}).short_mb == {}
