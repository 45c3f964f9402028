# SPDX-License-Identifier: Apache-2.0
"""Builds the images that 'make test' will need, which would otherwise leave a core idle."""

from concurrent.futures import ThreadPoolExecutor

from memlego_plugin.sandbox import image, kernels
from tests.openstack import images

if __name__ == "__main__":
    with ThreadPoolExecutor(1) as beside:
        debian = beside.submit(images.debian)
        for series in kernels.SERIES:
            image.build(series, print)
        images.tiny()
        debian.result()
