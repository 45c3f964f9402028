# SPDX-License-Identifier: Apache-2.0
"""MemLego's part of nova's static vendor data, beside whatever else an operator has there.

It is a script, as a tenant's cloud-config replaces a vendor's key by key. cloud-init
takes a list of parts under "cloud-init", so the operator's own are never rewritten.
"""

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


def part() -> str:
    return _HEADERS + (SOURCES / "install/bootstrap").read_text()


def merged(document: object, wanted: bool = True) -> dict[str, object]:
    """With the current part if it is `wanted`, and without any other of ours."""
    # cloud-init also takes the parts without the object around them.
    document = dict(document) if isinstance(document, dict) else {_KEY: document}
    theirs = document.get(_KEY)
    if not isinstance(theirs, str | list | None):
        raise InvalidError(
            f'its "{_KEY}" is {json.dumps(theirs)[:60]}, which cloud-init would not run: '
            "make it a string or a list of strings"
        )
    parts = [theirs] if isinstance(theirs, str) else list(theirs or [])
    parts = [p for p in parts if p and not str(p).startswith(_HEADERS)] + [part()] * wanted
    document[_KEY] = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts
    if not parts:
        del document[_KEY]
    return document


def update(path: Path, wanted: bool = True) -> bool:
    """Returns whether the file changed. A missing one is made, if our part is `wanted`."""
    path = path.resolve()
    if not wanted and not path.exists():
        raise NotFoundError(f"{path} does not exist: give nova's [api] vendordata_jsonfile_path")
    try:
        before = path.read_bytes() if path.exists() else b""
        theirs = json.loads(before) if before.strip() else {}
        document = merged(theirs, wanted)
    except ValueError as error:
        raise InvalidError(f"{path} is not JSON ({error}): correct it, and try again") from None
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None
    after = (json.dumps(document, indent=2) + "\n").encode()
    has_ours = json.dumps(_HEADERS).strip('"') in json.dumps(theirs)
    if after == before or not (wanted or has_ours):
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
