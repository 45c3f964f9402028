# SPDX-License-Identifier: Apache-2.0
"""What a guest gets when it asks for the bundle."""

import functools
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin.bundle import archive
from memlego_plugin.host.channel import protocol
from memlego_plugin.host.channel.protocol import Fetch
from memlego_plugin.spec import GuestAgent


@dataclass(frozen=True)
class Answer:
    text: bytes
    refusal: str | None = None


def answer(directory: Path, fetch: Fetch, agent: GuestAgent) -> Answer:
    if agent is not GuestAgent.INSTALL and not fetch.by_hand:
        return _refuse(f"its image has memlego_agent={agent}", final=True)
    try:
        file = (directory / archive.NAME).stat()
        if file.st_size > archive.MAX_BYTES:
            return _refuse("the host's bundle is too large: run 'memlego bundle build'")
        return _read(directory / archive.NAME, file.st_ino, file.st_mtime_ns)
    except OSError as error:
        why = f"the host has no bundle ({error.strerror})"
        return _refuse(f"{why}: run 'memlego bundle build' there")


@functools.lru_cache(maxsize=1)
def _read(path: Path, *_version: int) -> Answer:
    """One copy serves every guest."""
    return Answer(protocol.encode_bundle(path.read_bytes()))


def _refuse(reason: str, final: bool = False) -> Answer:
    return Answer(protocol.encode_bundle(archive.refusal(reason, final)), reason)
