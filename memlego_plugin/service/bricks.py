# SPDX-License-Identifier: Apache-2.0
"""The bricks of a host, each after those that it builds on."""

from pkgutil import resolve_name

BRICKS = [
    resolve_name("memlego_plugin.bricks.balloon.brick:Balloon"),
    resolve_name("memlego_plugin.bricks.demand.brick:Demand"),
    resolve_name("memlego_plugin.bricks.burst.brick:Burst"),
    resolve_name("memlego_plugin.bricks.swap.brick:Swap"),
    resolve_name("memlego_plugin.bricks.cache.brick:Cache"),
    resolve_name("memlego_plugin.bricks.pipe.brick:Pipe"),
    resolve_name("memlego_plugin.bricks.cold.brick:Cold"),
]
