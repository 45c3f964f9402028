# SPDX-License-Identifier: Apache-2.0
"""For tests that run on the kernel with KASAN and lockdep."""

import pytest

from memlego_plugin.sandbox import kernels

# lockdep turns itself off at its first finding, or when it runs out of room.
SANITIZERS_ARE_ON = (
    "grep -q ' kasan_report$' /proc/kallsyms && grep -q 'debug_locks: *1' /proc/lockdep_stats"
)
DEBUG_KERNEL = pytest.param(kernels.DEBUG, marks=[pytest.mark.long, pytest.mark.timeout(3600)])
