# SPDX-License-Identifier: Apache-2.0
"""Tests of MemLego that need only OpenStack's APIs, and any image that boots."""
