# SPDX-License-Identifier: Apache-2.0
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memlego_plugin.errors import MemLegoError
from memlego_plugin.policy import admission, drain
from memlego_plugin.policy.admission import Capacity, Promise
from memlego_plugin.service import orders
from memlego_plugin.service.orders import Orders

PROMISES = st.builds(
    lambda low, gap: Promise(low + gap, low), st.integers(32, 999), st.integers(0, 999)
)


def test_those_that_cost_least_go_first_and_the_rest_are_told_what_they_lack():
    promises = {"small": Promise(600, 500), "large": Promise(2000, 500), "huge": Promise(4000, 500)}
    plan = drain.plan(Capacity(5300, 100, 0, None), promises, set(promises), pooled={"large"})
    assert (plan.released, plan.short_mb) == (("small",), {"large": 1300, "huge": 1400})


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
    after = [Promise(p.ram_mb, None) if k in plan.released else p for k, p in promises.items()]
    admission.check_budget(host if pooled - {*plan.released} else replace(host, pool_mb=0), after)


def test_orders_format_1(tmp_path):
    path = tmp_path / "orders.json"
    assert Orders.read(path) == Orders()
    text = (
        '{"version": 1, "paused": true, "paused_guests": ["u"], "draining": true, '
        '"released": {"u": {"min_mb": "64"}}, "in_placement": false}'
    )
    orders.write(path, text)
    assert Orders.read(path) == Orders(True, ["u"], True, {"u": {"min_mb": "64"}})
    assert Orders.read(path).text() == text
    path.write_text(text[:40])
    assert Orders.read(path) == Orders()
    path.write_text('{"version": 2}')
    with pytest.raises(MemLegoError, match="has format 2"):
        Orders.read(path)
