# SPDX-License-Identifier: Apache-2.0
"""The one thing that setup.cfg cannot say: the driver's shim goes at the top of site-packages."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithShim(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is made of install_lib alone.
        install = self.get_finalized_command("install")
        site = install.install_lib if self.editable_mode else self.build_lib
        for file in Path("memlego_plugin/nova/shim").glob("_memlego_nova.*"):
            self.copy_file(str(file), site)


setup(cmdclass={"build_py": BuildWithShim})
