# SPDX-License-Identifier: Apache-2.0
"""Each definition of a domain that libvirt writes to disk, in order.

Most edits raise no libvirt event, but each writes a new file while the domain is locked. fanotify
hands over every such file, even one that the next edit has replaced already. inotify tells
when the file was deleted.
"""

import ctypes
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from memlego_plugin import linux
from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt.elements import from_text

LOG = logging.getLogger(__name__)

_DIRECTORY = b"/etc/libvirt/qemu"
_FAN_CLOEXEC = 0x1
_FAN_NONBLOCK = 0x2
_FAN_MARK_ADD = 0x1
_FAN_CLOSE_WRITE = 0x8
_FAN_EVENT_ON_CHILD = 0x8000000
_IN_MOVED_TO = 0x80
_IN_DELETE = 0x200
_IN_BYTES = 4096
_AT_FDCWD = -100
_FAN_EVENT = struct.Struct("=16xi4x")  # of struct fanotify_event_metadata, only the descriptor
_IN_EVENT = struct.Struct("=4xI4xI")  # of struct inotify_event, the mask and the name's length


class SavedDefinitions:
    """It only listens, so libvirt never waits for it."""

    def __init__(self, uuid: str, name: str) -> None:
        self._uuid, self._file_name = uuid, os.fsencode(f"{name}.xml")
        self._fds: list[int] = []
        saves = ctypes.c_uint64(_FAN_CLOSE_WRITE | _FAN_EVENT_ON_CHILD)
        try:
            flags = _FAN_CLOEXEC | _FAN_NONBLOCK
            self._fds.append(linux.call("fanotify_init", flags, os.O_RDONLY | os.O_CLOEXEC))
            linux.call("fanotify_mark", self._fds[0], _FAN_MARK_ADD, saves, _AT_FDCWD, _DIRECTORY)
            self._fds.append(linux.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC))
            linux.call("inotify_add_watch", self._fds[1], _DIRECTORY, _IN_MOVED_TO | _IN_DELETE)
        except OSError as error:
            LOG.warning("An edit of %r at this very moment would go unseen: %s", name, error)
            self.close()

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def take(self) -> list[str]:
        """Those since the last call."""
        return [xml for xml in self._files() if self._is_of_the_domain(xml)]

    def last_followed_undefine(self) -> bool:
        """Whether the domain was undefined right before it was last saved."""
        masks = []
        for events in self._read(1, _IN_BYTES):
            offset = 0
            while offset < len(events):
                mask, length = _IN_EVENT.unpack_from(events, offset)
                offset += _IN_EVENT.size + length
                if events[offset - length : offset].rstrip(b"\0") == self._file_name:
                    masks.append(mask)
        return masks[-2:] == [_IN_DELETE, _IN_MOVED_TO]

    def _files(self) -> Iterator[str]:
        for event in self._read(0, _FAN_EVENT.size):
            (fd,) = _FAN_EVENT.unpack(event)
            if fd >= 0:
                with os.fdopen(fd, "rb") as file:
                    yield file.read().decode(errors="replace")

    def _read(self, index: int, size: int) -> Iterator[bytes]:
        with suppress(BlockingIOError):
            while self._fds:
                yield os.read(self._fds[index], size)

    def _is_of_the_domain(self, xml: str) -> bool:
        try:
            return from_text(xml).findtext("uuid") == self._uuid
        except InvalidError:
            return False
