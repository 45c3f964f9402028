# SPDX-License-Identifier: Apache-2.0
from memlego_plugin.sandbox import cache, image, kernels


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
