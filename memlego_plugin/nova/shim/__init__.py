# SPDX-License-Identifier: Apache-2.0
"""Installed as nova.virt.memlego, since nova looks for compute drivers only under nova.virt."""

from memlego_plugin.nova.driver import MemLegoDriver

__all__ = ["MemLegoDriver"]
