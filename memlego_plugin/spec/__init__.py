# SPDX-License-Identifier: Apache-2.0
"""A guest's settings, flavor keys and image properties."""

from memlego_plugin.spec.model import GuestAgent, Spec

__all__ = ["GuestAgent", "Spec"]
