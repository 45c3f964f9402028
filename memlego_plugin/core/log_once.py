# SPDX-License-Identifier: Apache-2.0
"""Work that is tried again and again, and whose failure is logged only when it is news."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from memlego_plugin.errors import MemLegoError


class LogOnce:
    def __init__(self, log: logging.Logger, message: str, level: int = logging.ERROR) -> None:
        """`message` has one %s, for the error."""
        self._log = log
        self._message = message
        self._level = level
        self.error: str | None = None
        """That of the last try."""

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except (MemLegoError, OSError) as error:
            if str(error) != self.error:
                self._log.log(self._level, self._message, error)
            self.error = str(error)
        else:
            self.error = None
