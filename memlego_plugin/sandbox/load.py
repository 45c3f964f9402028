# SPDX-License-Identifier: Apache-2.0
"""Driving memlego-load in a guest. Its commands are listed in guest/load/main.c."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from typing_extensions import Self

from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox.sandbox import Sandbox

# Without huge pages, as Redis asks.
_START_REDIS = """
echo never >/sys/kernel/mm/transparent_hugepage/enabled
redis-server --port 0 --unixsocket /run/redis.sock --save '' --daemonize yes
until redis-cli -s /run/redis.sock ping >/dev/null 2>&1; do sleep 0.1; done
"""


@dataclass(frozen=True)
class Work:
    count: int
    seconds: float
    notes: dict[str, list[int]] = field(default_factory=dict)
    """What else the command has measured."""

    @property
    def per_second(self) -> float:
        return self.count / self.seconds


def start_redis(sandbox: Sandbox, name: str, prelude: str = "") -> None:
    sandbox.run(name, prelude + _START_REDIS)


class Load:
    """One process in the guest. It keeps its memory from one command to the next."""

    def __init__(self, sandbox: Sandbox, name: str, prelude: str = "") -> None:
        """`prelude` is shell to run first, in the same process."""
        self._name = name
        self._process = subprocess.Popen(
            sandbox.command(name, ["sh", "-ec", f"{prelude}\nexec memlego-load"]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            bufsize=1,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError), self._process:
            self.kill()

    def kill(self) -> None:
        """Safe in any thread. The process in the guest ends when it next reads or writes."""
        self._process.kill()

    def do(self, command: str, on_progress: Callable[[int], None] | None = None) -> Work:
        self.begin(command)
        return self.finish(on_progress)

    def begin(self, command: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{command}\n")

    def finish(self, on_progress: Callable[[int], None] | None = None) -> Work:
        assert self._process.stdout
        notes: dict[str, list[int]] = {}
        for line in self._process.stdout:
            match line.split():
                case ["done", count, seconds]:
                    return Work(int(count), float(seconds), notes)
                case ["note", name, value]:
                    notes.setdefault(name, []).append(int(value))
                case ["progress", count]:
                    if on_progress:
                        on_progress(int(count))
                case _:
                    raise MemLegoError(f"the load in {self._name} failed: {line.strip()!r}")
        raise MemLegoError(f"the load in {self._name} ended with status {self._process.wait()}")
