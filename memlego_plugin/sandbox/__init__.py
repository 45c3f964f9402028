# SPDX-License-Identifier: Apache-2.0
"""A private libvirt host with small real guests, under one directory."""
