# SPDX-License-Identifier: Apache-2.0
"""Extra-spec validators, so that nova's API refuses a bad key or value at once."""

from nova import exception
from nova.api.validation.extra_specs import base

from memlego_plugin.errors import InvalidError
from memlego_plugin.spec.flavor import PREFIX
from memlego_plugin.spec.model import KEYS, LEAST_FLOOR_MB, Spec
from memlego_plugin.spec.values import parse_keys


class _Validator(base.ExtraSpecValidator):
    """Judges by the parser that the driver will use. nova shows it one key at a time."""

    def validate(self, name: str, value: str | int) -> None:
        try:
            key = parse_keys([(name.removeprefix(PREFIX), str(value))], KEYS)
            Spec.parse({"min_mb": str(LEAST_FLOOR_MB), **key}.items())
        except InvalidError as error:
            raise exception.ValidationError(f"Validation failed; {PREFIX} {error}") from None


def register() -> list[base.ExtraSpecValidator]:
    return [
        _Validator(
            name=f"{PREFIX}{{key}}",
            description="A ceiling for MemLego. Setting min_mb, the floor, turns it on.",
            value={"type": str, "description": "MiB, shares or a switch, as the key has it."},
            parameters=[{"name": "key", "description": f"One of {KEYS}.", "pattern": ".*"}],
        )
    ]
