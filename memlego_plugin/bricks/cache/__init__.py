# SPDX-License-Identifier: Apache-2.0
"""Lends idle pool memory as a read cache for a guest's disks."""
