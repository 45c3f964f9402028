# SPDX-License-Identifier: Apache-2.0
"""Checks of a host and of its nova configuration. None of them changes anything."""
