# SPDX-License-Identifier: Apache-2.0
"""A process between one guest's remote port and a lender's memcached. It trusts neither.

It encrypts each block under a key that never leaves it. The agent gives it its orders as a line
of JSON on stdin, and it ends when that closes. Its last words on stderr say why it ended.
"""

import itertools
import json
import os
import pwd
import resource
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pymemcache.client.base import Client

from memlego_plugin.host.token_bucket import TokenBucket

LENDER_FAULT = "the lender "
BLOCK_BYTES = 4096
PUT, GET = 1, 2
COMMAND = struct.Struct("<II")
MOST_BLOCKS_PER_S = 32768
_NONCE_BYTES = 12
_BATCH = 64
_READ_BYTES = 1 << 16
# All that an earlier session can have left in the port.
_MOST_SKIPPED_BYTES = 8 << 20
_LENDER_S = 2.0
# A lender says how long its answer is.
_MOST_HEAP_BYTES = 256 << 20

Command = tuple[int, bytes | None]
"""A slot, and a block to put there or None to get it."""


class GuestError(Exception):
    """The guest did what no daemon would."""


class Store:
    """A guest's slots at the lender."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._prefix = secrets.token_hex(6).encode()
        self._nonces = (count.to_bytes(_NONCE_BYTES, "little") for count in itertools.count())

    def put(self, blocks: dict[int, bytes]) -> None:
        items = {}
        for slot, block in blocks.items():
            key, nonce = self._key(slot), next(self._nonces)
            items[key] = nonce + self._cipher.encrypt(nonce, block, key)
        self._client.set_many(items, noreply=True)

    def get(self, slots: Sequence[int]) -> bytes:
        """Zeros for each that has gone. One that is out of date is for the guest to find."""
        keys = [*map(self._key, slots)]
        items = self._client.get_many(keys)
        return b"".join(
            self._cipher.decrypt(item[:_NONCE_BYTES], item[_NONCE_BYTES:], key)
            if (item := items.get(key))
            else bytes(BLOCK_BYTES)
            for key in keys
        )

    def _key(self, slot: int) -> bytes:
        return b"%s%08x" % (self._prefix, slot)


def _receive(guest: socket.socket, session: int) -> Iterator[bytes]:
    """All that follows the session's number, until the port closes."""
    greeting, seen, skipped = session.to_bytes(8, "little"), b"", 0
    try:
        while greeting not in seen:
            if not (data := guest.recv(_READ_BYTES)):
                return
            if (skipped := skipped + len(data)) > _MOST_SKIPPED_BYTES:
                raise GuestError("it does not begin the session")
            seen = seen[-len(greeting) :] + data
        yield seen.partition(greeting)[2]
        yield from iter(lambda: guest.recv(_READ_BYTES), b"")
    except OSError as error:
        raise GuestError("its port has closed") from error


def _take_commands(received: bytearray, slots: int) -> list[Command]:
    commands: list[Command] = []
    while len(received) >= COMMAND.size and len(commands) < _BATCH:
        operation, slot = COMMAND.unpack_from(received)
        if operation not in (PUT, GET) or slot >= slots:
            raise GuestError(f"it sent operation {operation} for slot {slot} of {slots}")
        if len(received) < (end := COMMAND.size + BLOCK_BYTES * (operation == PUT)):
            break
        commands.append((slot, bytes(received[COMMAND.size : end]) or None))
        del received[:end]
    return commands


def relay(guest: socket.socket, store: Store, session: int, slots: int) -> None:
    """What has come together goes to the lender together, which hides the network's delay."""
    received, bucket = bytearray(), TokenBucket(MOST_BLOCKS_PER_S, MOST_BLOCKS_PER_S // 10)
    for data in _receive(guest, session):
        received += data
        while commands := _take_commands(received, slots):
            while not bucket.take(time.monotonic(), len(commands)):
                time.sleep(len(commands) / MOST_BLOCKS_PER_S)
            for is_get, run in itertools.groupby(commands, lambda command: not command[1]):
                if is_get:
                    _answer(guest, store.get([slot for slot, _ in run]))
                else:
                    store.put({slot: block for slot, block in run if block})


def _answer(guest: socket.socket, blocks: bytes) -> None:
    try:
        guest.sendall(blocks)
    except OSError as error:
        raise GuestError("its port has closed") from error


def _drop_privileges(name: str) -> None:
    """A process that has changed its user cannot be traced by that user's others."""
    user = pwd.getpwnam(name)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_HEAP_BYTES,) * 2)
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def _end_with_agent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _main() -> None:
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_agent, daemon=True).start()
    guest, loan = socket.socket(socket.AF_UNIX), orders["loan"]
    guest.connect(orders["port"])
    # Python would load this when it connects, and by then may not read its own files.
    loan["address"].encode("idna")
    _drop_privileges(orders["user"])
    client = Client(
        (loan["address"], loan["port"]), connect_timeout=_LENDER_S, timeout=_LENDER_S, no_delay=True
    )
    try:
        client.set("login", loan["login"], noreply=False)
        relay(guest, Store(client), orders["session"], orders["slots"])
    except GuestError as error:
        sys.exit(f"the guest's session has ended, as {error}")
    except Exception as error:
        # Only the kind, as the text may be the lender's.
        why = "sent a forged block" if isinstance(error, InvalidTag) else "failed"
        print(f"{LENDER_FAULT}{why} ({type(error).__name__})", file=sys.stderr, flush=True)
        # The port stays open until the agent has heard this, or it would blame the guest.
        os.close(sys.stderr.fileno())
        _end_with_agent()


if __name__ == "__main__":
    _main()
