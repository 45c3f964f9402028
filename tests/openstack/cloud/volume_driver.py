# SPDX-License-Identifier: Apache-2.0
"""cinder's NFS driver, offering multi-attach as vendors' drivers that build on it do."""

from cinder.volume.drivers import nfs


class Driver(nfs.NfsDriver):
    def _update_volume_stats(self):
        super()._update_volume_stats()
        self._stats["multiattach"] = True
