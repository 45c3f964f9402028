# SPDX-License-Identifier: Apache-2.0
"""The configuration file: its options, and the checked settings made from them."""

from memlego_plugin.conf.options import list_opts
from memlego_plugin.conf.settings import Settings, files_read, load, socket_in

__all__ = ["Settings", "files_read", "list_opts", "load", "socket_in"]
