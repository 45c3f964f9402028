# SPDX-License-Identifier: Apache-2.0
"""What the agent talks to: libvirt, the guest channel and /proc."""
