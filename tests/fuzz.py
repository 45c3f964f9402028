# SPDX-License-Identifier: Apache-2.0
"""Seeded streams for either end of the channel. Most frames are sound, so that they get parsed."""

from memlego_plugin.host.channel import protocol

_EDGES = (0, 0, 1, 1, 2, 7, 16, 31, 255, 4096, 32767, 32768, 2**31 - 1, 2**31, 2**32 - 1)
# Each side of the lengths that some message has, at least or at most.
_LENGTHS = (0, 16, 20, 24, 36, 40, 60, 64, 784, 2960, 4120, 4136, 5136, protocol.MAX_PAYLOAD - 1)


def words(dice, count):
    picks = (dice.choice((*_EDGES, dice.getrandbits(12))) for _ in range(count))
    return b"".join(word.to_bytes(4, "little") for word in picks)


def frame(dice):
    length = max(0, dice.choice(_LENGTHS) + dice.choice((-1, 0, 0, 0, 1)))
    payload = (words(dice, 16) + dice.randbytes(length))[:length]
    return protocol.frame(
        dice.randrange(12), payload, dice.choice((*[protocol.VERSION] * 30, 0, 2))
    )


def stream(dice, frames):
    pieces = []
    for _ in range(frames):
        piece = bytearray(frame(dice))
        match dice.randrange(12):
            case 0:
                piece[dice.randrange(min(len(piece), 16))] ^= 1 << dice.randrange(8)
            case 1:
                del piece[dice.randrange(len(piece)) :]
            case 2:
                del piece[: dice.randrange(len(piece))]
        pieces.append(piece)
    return b"".join(pieces)
