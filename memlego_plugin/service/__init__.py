# SPDX-License-Identifier: Apache-2.0
"""The compute-node agent and its helpers."""
