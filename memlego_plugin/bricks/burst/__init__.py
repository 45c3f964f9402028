# SPDX-License-Identifier: Apache-2.0
"""Plugs RAM beyond a guest's own, which is charged to the pool."""
