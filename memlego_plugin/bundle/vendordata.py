# SPDX-License-Identifier: Apache-2.0
"""MemLego's part of nova's static vendor data, beside whatever else an operator has there.

It is a script, as a tenant's cloud-config replaces a vendor's key by key. The operator's own parts
go with it into one MIME message, as a list crashes cloud-init before 21.2. They come out unchanged.
"""

import base64
import json
import os
import shutil
from pathlib import Path

from memlego_plugin.bundle.sources import SOURCES
from memlego_plugin.errors import InvalidError, NotFoundError

# The name keeps it apart from the operator's scripts, and tells it from them later.
_HEADERS = (
    'Content-Type: text/x-shellscript; charset="us-ascii"\n'
    "MIME-Version: 1.0\n"
    'Content-Disposition: attachment; filename="memlego-install"\n\n'
)
_KEY = "cloud-init"
_BOUNDARY = "==memlego-vendor-data=="
_START = f'Content-Type: multipart/mixed; boundary="{_BOUNDARY}"\nMIME-Version: 1.0\n'
_BETWEEN, _END = f"\n--{_BOUNDARY}\n", f"\n--{_BOUNDARY}--\n"
# cloud-init tells the real type of such a part by its first line.
_PLAIN = 'Content-Type: text/plain; charset="utf-8"\nContent-Transfer-Encoding: base64\n\n'


def part() -> str:
    return _HEADERS + (SOURCES / "install/bootstrap").read_text()


def merged(document: object, wanted: bool = True) -> dict[str, object]:
    """With the current part if it is `wanted`, and without any other of ours."""
    # cloud-init also takes the parts without the object around them.
    document = dict(document) if isinstance(document, dict) else {_KEY: document}
    theirs = document.get(_KEY)
    given = theirs if isinstance(theirs, list) else [theirs]
    if not all(isinstance(each, str | None) for each in given):
        raise InvalidError(
            f'its "{_KEY}" is {json.dumps(theirs)[:60]}, which cloud-init would not run: '
            "make it a string or a list of strings"
        )
    parts = [each for text in given if text for each in _unpacked(str(text))]
    parts = [each for each in parts if not each.startswith(_HEADERS)] + [part()] * wanted
    if not parts:
        document.pop(_KEY, None)
    elif len(parts) == 1:
        document[_KEY] = parts[0]
    else:
        document[_KEY] = _packed(parts) if wanted else parts
    return document


def _packed(parts: list[str]) -> str:
    def encoded(text: str) -> str:
        # By cloud-init's own test, it is a message already.
        if b"mime-version:" in text.encode()[:4096].lower():
            return text
        return _PLAIN + base64.encodebytes(text.encode()).decode()

    return _BETWEEN.join([_START, *map(encoded, parts)]) + _END


def _unpacked(text: str) -> list[str]:
    if not text.startswith(_START):
        return [text]
    return [
        base64.b64decode(each.removeprefix(_PLAIN)).decode() if each.startswith(_PLAIN) else each
        for each in text.removesuffix(_END).split(_BETWEEN)[1:]
    ]


def update(path: Path, wanted: bool = True) -> bool:
    """Returns whether the file changed. A missing one is made, if our part is `wanted`."""
    path = path.resolve()
    if not wanted and not path.exists():
        raise NotFoundError(f"{path} does not exist: give nova's [api] vendordata_jsonfile_path")
    try:
        before = path.read_bytes() if path.exists() else b""
        theirs = json.loads(before) if before.strip() else {}
        if not wanted and json.dumps(_HEADERS).strip('"') not in json.dumps(theirs):
            return False
        document = merged(theirs, wanted)
    except ValueError as error:
        raise InvalidError(f"{path} is not JSON ({error}): correct it, and try again") from None
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None
    after = (json.dumps(document, indent=2) + "\n").encode()
    if after == before:
        return False
    draft = path.with_name(f"{path.name}.new")
    try:
        draft.touch(mode=0o600)
        draft.write_bytes(after)
        if path.exists():
            shutil.copymode(path, draft)
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        else:
            draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return True
