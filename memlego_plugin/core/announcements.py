# SPDX-License-Identifier: Apache-2.0
"""What the agents tell one another unasked. Each brick has its own entry, under its name."""

from collections.abc import Callable, Iterator, Mapping


class Announcements:
    def __init__(self) -> None:
        self.own: dict[str, object] = {}
        self.send_soon: Callable[[], None] = lambda: None
        self._heard: dict[str, dict[str, object]] = {}

    def announce(self, brick: str, value: object) -> None:
        """`value` is plain data. None withdraws the last one."""
        self.own = self.own | {brick: value}
        self.send_soon()

    def hear(self, host: str, entries: Mapping[str, object]) -> None:
        """Safe in any thread."""
        self._heard[host] = dict(entries)

    def of(self, host: str, brick: str) -> object:
        return self._heard.get(host, {}).get(brick)

    def hosts(self, brick: str) -> Iterator[str]:
        """The others that have an entry."""
        return (host for host in [*self._heard] if self.of(host, brick))

    def forget(self, host: str, brick: str) -> None:
        """Until that host next speaks."""
        self._heard.get(host, {}).pop(brick, None)
