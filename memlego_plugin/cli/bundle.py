# SPDX-License-Identifier: Apache-2.0
"""What an operator installs: memlego bundle build, vendordata add | remove, and files"""

import argparse
import tempfile
from pathlib import Path

from memlego_plugin.bundle import archive, packages, vendordata
from memlego_plugin.cli.common import Commands, configuration, plain


def register(commands: Commands, common: argparse.ArgumentParser) -> None:
    parser = commands.add_parser("bundle", parents=[common], help="make what guests install")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    summary = "build the guest's daemon and scripts, and modules for the kernels named"
    parser = actions.add_parser("build", parents=[common], help=summary, description=summary)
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
    parser.set_defaults(run=_build)

    parser = commands.add_parser("vendordata", help="have cloud-init install the guest's side")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, summary in (
        ("add", "merge MemLego's script into nova's static vendor data"),
        ("remove", "take it out again"),
    ):
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("file", type=Path, help="nova's [api] vendordata_jsonfile_path")
        parser.set_defaults(run=_vendordata, wanted=name == "add")

    summary = "print the directory that has this release's etc/ and host-module/"
    parser = commands.add_parser("files", help=summary, description=summary)
    parser.set_defaults(run=lambda _: print(Path(__file__).parents[1] / "files"))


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
        print(plain(f"Wrote {file}"))
    print(f"Prebuilt modules: {', '.join(releases) or 'none'}. Other kernels need DKMS.")


def _vendordata(args: argparse.Namespace) -> None:
    changed = vendordata.update(args.file, args.wanted)
    print(plain(f"{args.file} is {'updated' if changed else 'up to date'}."))
