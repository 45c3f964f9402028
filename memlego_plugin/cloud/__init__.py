# SPDX-License-Identifier: Apache-2.0
"""The whole cloud as its operator sees it: through OpenStack's APIs, and the agents' RPC."""
