# SPDX-License-Identifier: Apache-2.0
"""What the operator has told this host to do. It outlasts the agent."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path

from typing_extensions import Self

from memlego_plugin import linux
from memlego_plugin.errors import MemLegoError

LOG = logging.getLogger(__name__)

VERSION = 1


@dataclass
class AdminState:
    paused: bool = False
    paused_guests: list[str] = field(default_factory=list)
    draining: bool = False
    released: dict[str, dict[str, str]] = field(default_factory=dict)
    """The attributes of each spec that the drain has taken away, by UUID."""
    in_placement: bool = False
    """By the word of nova's driver, Placement has this host's floors."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            document = json.loads(path.read_bytes())
            if int(document["version"]) > VERSION:
                raise MemLegoError(
                    f"{path} has format {document['version']}, and this release reads up to "
                    f"{VERSION}: install the release that wrote it"
                )
            return cls(
                paused=bool(document["paused"]),
                paused_guests=[str(uuid) for uuid in document["paused_guests"]],
                draining=bool(document["draining"]),
                released={uuid: dict(keys) for uuid, keys in dict(document["released"]).items()},
                in_placement=bool(document["in_placement"]),
            )
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            LOG.error("%s is damaged (%.200r), so nothing is paused or drained", path, error)
            return cls()

    def text(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})


def write(path: Path, text: str) -> None:
    try:
        linux.write_durably(path, text)
    except OSError as error:
        raise MemLegoError(
            f"that holds only until the agent restarts, as {path} cannot be written "
            f"({error.strerror}): mend that, and repeat the command"
        ) from None
