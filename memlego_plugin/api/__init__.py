# SPDX-License-Identifier: Apache-2.0
"""The local socket, RPC between agents, and their clients."""
