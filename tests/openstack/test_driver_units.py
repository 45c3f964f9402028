# SPDX-License-Identifier: Apache-2.0
"""The driver against nova's real classes."""

import pytest
from nova import version
from nova.virt.libvirt.driver import LibvirtDriver

from memlego_plugin.errors import InvalidError
from memlego_plugin.nova import compat
from memlego_plugin.nova.driver import MemLegoDriver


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
