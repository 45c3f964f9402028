# SPDX-License-Identifier: Apache-2.0
"""The real agent on a fake hypervisor, with a virtual clock and seeded delays."""
