# SPDX-License-Identifier: Apache-2.0
import pytest
from lxml import etree

from memlego_plugin.sandbox import cache, domain, image, kernels
from memlego_plugin.sandbox.plan import Plan


def test_a_kernel_rebuilt_under_the_same_release_gets_a_new_image(monkeypatch, tmp_path):
    def image_for(build):
        root = tmp_path / build
        modules = root / "lib/modules/6.12.0-debug"
        modules.mkdir(parents=True, exist_ok=True)
        (modules / "modules.order").touch()
        monkeypatch.setattr(kernels, "fetch", lambda *_: kernels.Kernel.under(root))
        return image.build(kernels.DEBUG, print)

    monkeypatch.setattr(image, "_debian", lambda _: tmp_path)
    monkeypatch.setattr(cache, "built", lambda name, version, _: tmp_path / name / version)
    assert image_for("first") == image_for("first") != image_for("second")


@pytest.mark.parametrize(("accel", "vcpus", "slots"), [("tcg", 1, 2), ("tcg", 4, 4), ("kvm", 1, 1)])
def test_an_emulated_guest_has_the_second_cpu_slot_that_keeps_its_barriers(accel, vcpus, slots):
    (guest,) = Plan.checked(1024, 0, [f"g:ram_mb=256,vcpus={vcpus}"]).guests
    element = etree.fromstring(domain.build(guest, 0, accel)).find("vcpu")
    assert (element.get("current"), element.text) == (str(vcpus), str(slots))
