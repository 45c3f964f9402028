# SPDX-License-Identifier: Apache-2.0
"""The test programs, and a way to run many of them in one login."""

from dataclasses import dataclass

from tests.guards.building import FLAGS, HERE, cc, clang

LEVELS = "O0", "O2"
_SECRETS = HERE / "secrets.c", HERE / "another_file.c"


def build_secrets(directory, name, *flags, protected=True):
    libraries = f"-L{directory}", "-lspy", "-lmemlego", "-Wl,-rpath,$ORIGIN"
    listing = HERE / "secrets.list" if protected else None
    clang(directory / name, *FLAGS, *flags, *_SECRETS, *libraries, listing=listing)


def build_all(directory):
    # Lazy binding would leave the registers on the stack, in plain builds and protected ones.
    cc(directory / "libspy.so", "-shared", "-fPIC", "-Wl,-z,now", HERE / "spy.c")
    for level in LEVELS:
        build_secrets(directory, f"plain-{level}", f"-{level}", protected=False)
        build_secrets(directory, f"protected-{level}", f"-{level}", "-g")
    cc(directory / "vault_tool", HERE / "vault_tool.c")
    cc(directory / "overflow", HERE / "overflow.c", "-rdynamic", "-lmemlego")
    cc(directory / "writer", HERE / "writer.c", "-lmemlego")
    return directory


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    errors: str


def outcomes(rig, commands):
    script = "".join(
        f"status=0; ({command}) >/run/out 2>/run/err || status=$?\n"
        r"""printf '%s\036%s\036%s\035' $status "$(cat /run/out)" "$(cat /run/err)";"""
        for command in commands
    )
    records = (each.split("\x1e") for each in rig.run("g", script, 500).split("\x1d")[:-1])
    return {
        command: Outcome(int(status), output, errors)
        for command, (status, output, errors) in zip(commands, records, strict=True)
    }


def outcome(rig, command):
    return outcomes(rig, [command])[command]
