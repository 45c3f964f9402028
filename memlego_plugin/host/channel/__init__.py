# SPDX-License-Identifier: Apache-2.0
"""The virtio-serial channel to a guest's daemon."""
