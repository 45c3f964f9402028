# SPDX-License-Identifier: Apache-2.0
"""The memlego command."""
