# SPDX-License-Identifier: Apache-2.0
"""The planner of 'memlego rebalance' as a goal and a strategy of OpenStack Watcher."""
