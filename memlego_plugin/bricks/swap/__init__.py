# SPDX-License-Identifier: Apache-2.0
"""Makes the pool a write-back tier in front of a guest's swap disk."""
