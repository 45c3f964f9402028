# SPDX-License-Identifier: Apache-2.0
"""MemLego: safe and fast memory overcommit for libvirt hosts."""
