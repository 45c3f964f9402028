# SPDX-License-Identifier: Apache-2.0
"""The driver against nova's real classes."""

from unittest import mock

import libvirt
import pytest
from nova import exception, version
from nova.compute.manager import ComputeManager
from nova.virt.libvirt.driver import LibvirtDriver

from memlego_plugin.errors import InvalidError, NoRoomError
from memlego_plugin.nova import compat, manager, postcopy
from memlego_plugin.nova.driver import MemLegoDriver
from memlego_plugin.nova.refusals import refusing


def test_every_override_is_checked_and_fits_this_nova(caplog):
    compat.check(MemLegoDriver, LibvirtDriver, version.version_string())
    assert not caplog.text
    for name, method in vars(MemLegoDriver).items():
        if callable(method) and not name.startswith("__") and hasattr(LibvirtDriver, name):
            assert method.overrides, name


def test_an_untested_nova_gets_a_warning_and_one_that_does_not_fit_an_error(caplog):
    compat.check(MemLegoDriver, LibvirtDriver, "99.0.0")
    assert "this is 99.0.0" in caplog.text

    class Changed(LibvirtDriver):
        def suspend(self, instance): ...

    class Gone(LibvirtDriver):
        _soft_reboot = None

    for base, complaint in ((Changed, "suspend takes"), (Gone, "_soft_reboot is gone")):
        with pytest.raises(InvalidError, match=complaint):
            compat.check(MemLegoDriver, base, "99.0.0")


@pytest.mark.parametrize(
    ("permitted", "ours"),
    [(0, 0), (libvirt.VIR_MIGRATE_POSTCOPY, libvirt.VIR_MIGRATE_AUTO_CONVERGE)],
)
def test_auto_converge_takes_the_place_of_post_copy(permitted, ours):
    driver = object.__new__(MemLegoDriver)
    driver._block_migration_flags = libvirt.VIR_MIGRATE_LIVE | permitted
    with postcopy.off(True):
        assert driver._block_migration_flags == libvirt.VIR_MIGRATE_LIVE | ours
    assert driver._block_migration_flags == libvirt.VIR_MIGRATE_LIVE | permitted


def test_nova_counts_every_failed_build_but_a_refusal():
    compute = object.__new__(ComputeManager)
    compute.rt = mock.Mock()
    manager.count_no_refusals(compute)
    for error, count in ((NoRoomError("full"), 0), (exception.InternalError("broken"), 1)):
        with pytest.raises(exception.NovaException), manager.building(), refusing():
            raise error
        compute._build_failed("node")
        assert compute.rt.build_failed.call_count == count
