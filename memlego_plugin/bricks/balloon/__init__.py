# SPDX-License-Identifier: Apache-2.0
"""Moves a guest's RAM between its floor and its full size."""
