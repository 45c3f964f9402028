# SPDX-License-Identifier: Apache-2.0
"""For tests that run on the kernel with KASAN and lockdep, or on those of other suites."""

import pytest

from memlego_plugin.sandbox import kernels

# lockdep turns itself off at its first finding, or when it runs out of room.
SANITIZERS_ARE_ON = (
    "grep -q ' kasan_report$' /proc/kallsyms && grep -q 'debug_locks: *1' /proc/lockdep_stats"
)
DEBUG_KERNEL = pytest.param(kernels.DEBUG, marks=[pytest.mark.long, pytest.mark.timeout(3600)])
OTHER_KERNELS = [pytest.param(series, marks=pytest.mark.long) for series in kernels.OTHER_SUITES]
NEWEST_KERNEL = OTHER_KERNELS[-1]
