# SPDX-License-Identifier: Apache-2.0
"""What an operator installs: memlego bundle build, vendordata add | remove, and files"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from memlego_plugin.bundle import archive, packages, vendordata
from memlego_plugin.cli.common import Commands, configuration, say


def register(commands: Commands) -> None:
    summary = "build the guest's daemon and scripts, and modules for the kernels named"
    parser = commands.group("bundle", "make what guests install").add("build", summary, _build)
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="RELEASE|DIR",
        help="a guest's 'uname -r', or the directory of its kernel's headers; may be repeated, "
        "and modules built earlier are kept",
    )
    parser.add_argument("--dir", type=Path, help="where to put it (default: [guest] bundle_dir)")
    parser.add_argument("--deb", action="store_true", help="make .deb packages of it as well")
    parser.add_argument("--rpm", action="store_true", help="make RPMs of it as well")

    actions = commands.group("vendordata", "have cloud-init install the guest's side", config=False)
    for name, summary in (
        ("add", "merge MemLego's script into nova's static vendor data"),
        ("remove", "take it out again"),
    ):
        parser = actions.add(name, summary, partial(_vendordata, name == "add"))
        parser.add_argument("file", type=Path, help="nova's [api] vendordata_jsonfile_path")

    summary = "print the directory that has this release's etc/ and host-module/"
    commands.add(
        "files", summary, lambda _: print(Path(__file__).parents[1] / "files"), config=False
    )


def _build(args: argparse.Namespace) -> None:
    directory: Path = (args.dir or configuration(args).bundle_dir).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    made = [directory / archive.NAME]
    with tempfile.TemporaryDirectory() as scratch:
        trees = Path(scratch)
        releases = archive.lay_out(trees, args.kernel, made[0], print)
        for pack in [packages.deb] * args.deb + [packages.rpm] * args.rpm:
            made += [pack(each, trees, directory) for each in (packages.GUEST, packages.VAULT)]
        archive.write(trees, made[0])
    for file in made:
        say(f"Wrote {file}")
    print(f"Prebuilt modules: {', '.join(releases) or 'none'}. Other kernels need DKMS.")


def _vendordata(wanted: bool, args: argparse.Namespace) -> None:
    changed = vendordata.update(args.file, wanted)
    say(f"{args.file} is {'updated' if changed else 'up to date'}.")
