# SPDX-License-Identifier: Apache-2.0
"""Runs in the emulated host: takes scripts from its serial port, and sends back their output.

Each line either way is JSON, or empty. It ends when the other side closes, and the host then
powers off.
"""

import json
import os
import select
import subprocess
import tempfile
import time
from pathlib import Path

_POLL_S = 1.0


def _run(script, port, send):
    # Files and not pipes, which a daemon that the script leaves behind would hold open.
    with tempfile.NamedTemporaryFile(dir="/run") as out, tempfile.TemporaryFile(dir="/run") as err:
        process = subprocess.Popen(
            ["sh", "-ec", script], stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        ended = os.pidfd_open(process.pid)
        with Path(out.name).open(errors="replace") as reader:
            status = None
            while status is None:
                # Not wait(), whose rapid polling would take time from what is being measured.
                if port in select.select([ended, port], [], [], _POLL_S)[0] and not port.read(4096):
                    raise SystemExit
                status = process.poll()
                if text := reader.read():
                    send(output=text)
        os.close(ended)
        err.seek(0)
        send(status=status, errors=err.read().decode(errors="replace"))


def main():
    # The port appears a moment after its driver has loaded.
    while not (found := list(Path("/dev").glob("vport*"))):
        time.sleep(0.05)
    with found[0].open("r+b", buffering=0) as port:

        def send(**message):
            data = f"{json.dumps(message)}\n".encode()
            while data:
                data = data[port.write(data) :]

        send(status=0, errors="")
        for line in port:
            if line.strip():
                _run(json.loads(line), port, send)


if __name__ == "__main__":
    main()
