# SPDX-License-Identifier: Apache-2.0
"""Named settings of the policy, from the one that leaves guests the most to the least."""

from memlego_plugin.policy.model import Tuning

DEFAULT = "balanced"
PRESETS = {
    "cautious": Tuning(
        critical_free=0.20,
        cushion_free=0.30,
        warn_free=0.40,
        comfort_free=0.45,
        burst_free=0.35,
        fall_weight=0.03,
        hot_cache_s=900.0,
        dead_band_mb=32,
        hold_off_s=30.0,
        give_back_s=120.0,
        cold_s=120.0,
        stall_target=0.001,
    ),
    "balanced": Tuning(),
    "dense": Tuning(
        critical_free=0.10,
        cushion_free=0.14,
        warn_free=0.20,
        comfort_free=0.25,
        burst_free=0.17,
        fall_weight=0.25,
        hot_cache_s=120.0,
        hold_off_s=3.0,
        give_back_s=30.0,
        cold_s=15.0,
        stall_target=0.02,
    ),
}
