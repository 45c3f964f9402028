# SPDX-License-Identifier: Apache-2.0
"""libvirt, and the devices of its QEMU."""

import threading
from collections.abc import Generator
from concurrent import futures
from contextlib import closing

import libvirt

from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, fault, ok, warning
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt import hypervisor
from memlego_plugin.host.libvirt.hypervisor import Qemu

_ANSWER_S = 20.0
_OLDEST_TESTED = {"libvirt": 9_000_000, "QEMU": 7_002_000}


def check(settings: Settings) -> Generator[Finding, None, Qemu | None]:
    uri, answer = settings.libvirt_uri, futures.Future[tuple[dict[str, int], Qemu]]()

    def ask() -> None:
        try:
            with hypervisor.translated_errors(), closing(libvirt.open(uri)) as connection:
                versions = {"libvirt": connection.getLibVersion(), "QEMU": connection.getVersion()}
                answer.set_result((versions, hypervisor.probe(connection)))
        except MemLegoError as error:
            answer.set_exception(error)

    # libvirt has no time-out of its own.
    threading.Thread(target=ask, daemon=True).start()
    try:
        versions, qemu = answer.result(_ANSWER_S)
    except (MemLegoError, futures.TimeoutError) as error:
        text = f"{uri}: {str(error) or f'no answer in {_ANSWER_S:.0f} s'}"
        yield fault("libvirt", text, "run this as root, restart libvirtd, or check [libvirt] uri")
        return None

    for name, number in versions.items():
        text = f"{name} {_dotted(number)}"
        if number >= _OLDEST_TESTED[name]:
            yield ok(name.lower(), text)
        else:
            fix = f"upgrade to {_dotted(_OLDEST_TESTED[name])} or later"
            yield warning(name.lower(), f"{text} is older than any that was tested", fix)
    for device, bricks, has in (
        ("ivshmem", "swap, cache and pipes", qemu.has_ivshmem),
        ("virtio-mem", "burst", qemu.has_virtio_mem),
    ):
        if has:
            yield ok("qemu", f"it has {device}, for {bricks}")
        else:
            fix = "use a QEMU that has it, such as Debian's, or flavors without them"
            yield warning("qemu", f"it lacks {device}, and so {bricks}", fix)
    return qemu


def _dotted(number: int) -> str:
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"
