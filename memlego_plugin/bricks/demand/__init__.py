# SPDX-License-Identifier: Apache-2.0
"""The demand brick: the guest's daemon reports pressure at once, and its working set."""
