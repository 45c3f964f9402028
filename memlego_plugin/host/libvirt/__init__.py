# SPDX-License-Identifier: Apache-2.0
"""libvirt: connections, events, and domain XML."""
