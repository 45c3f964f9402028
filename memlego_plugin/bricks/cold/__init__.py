# SPDX-License-Identifier: Apache-2.0
"""The host pages guests' cold memory out, to zswap and on to its swap."""
