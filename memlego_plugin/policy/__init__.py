# SPDX-License-Identifier: Apache-2.0
"""Pure decisions: no I/O and no clock."""
