# SPDX-License-Identifier: Apache-2.0
"""What the agent tells operators: status, metrics, alerts and the journal."""
