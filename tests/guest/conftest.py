# SPDX-License-Identifier: Apache-2.0
import pytest

from memlego_plugin.sandbox import kernels

# These exercise the agent and the daemon, which are the same on every kernel.
NOT_OF_THE_MODULE = (
    "test_without_the_agent_it_writes_through_and_a_new_one_takes_it_up",
    "test_a_lost_ledger_is_rebuilt",
    "test_the_daemon_can_be_killed_at_any_moment",
    "test_the_pool_goes_on_without_libvirtd",
)
SAME_ON_EACH_KERNEL = (
    "test_the_share_grows_and_shrinks_with_use",
    "test_chunks_left_full_of_holes_are_compacted_and_given_back",
    "test_near_the_ceiling_old_chunks_move_to_disk_while_two_loads_race_with_that",
    "test_if_the_disk_cannot_be_taken_over_plain_swap_stays_on",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_same = item.originalname in SAME_ON_EACH_KERNEL and _kernel(item) != kernels.SERIES[0]
        # The soak has these faults too.
        if is_same or item.originalname in NOT_OF_THE_MODULE:
            item.add_marker(pytest.mark.long)
    items[:] = [item for item in items if not _is_beyond_the_debug_kernel(item)]


def _is_beyond_the_debug_kernel(item):
    """That has no SCSI."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_needless = item.originalname in NOT_OF_THE_MODULE or params.get("target") == "sda"
    return is_needless and kernels.DEBUG in params.values()


def _kernel(item):
    return item.callspec.params["host"]
