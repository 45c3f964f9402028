# SPDX-License-Identifier: Apache-2.0
"""The pool: windows, and the ledger of who holds which chunk."""
