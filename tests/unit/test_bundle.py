# SPDX-License-Identifier: Apache-2.0
import asyncio
import base64
import io
import json
import os
import re
import subprocess
import tarfile
from email import message_from_string
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import pytest

from memlego_plugin.bundle import archive, sources, vendordata
from memlego_plugin.cli.main import main
from memlego_plugin.core.loops import bundles
from memlego_plugin.errors import InvalidError, NotFoundError
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Decoder, Fetch
from memlego_plugin.sandbox import kernels
from memlego_plugin.spec import GuestAgent
from tests import wire

THEIRS = "#cloud-config\nntp: {enabled: true}\n"


def unpacked(answer):
    lines = answer.text.split(b"MEMLEGO-BUNDLE-1\n")[1].removesuffix(b"MEMLEGO-END\n")
    return tarfile.open(fileobj=io.BytesIO(base64.decodebytes(lines)))


def test_the_scripts_two_requests_are_the_protocols():
    script = (sources.SOURCES / "install/bootstrap").read_text()
    sent = [
        subprocess.check_output(["printf", each]) for each in re.findall("request='(.*)'", script)
    ]
    assert sent == [Fetch(by_hand=True).encode(), Fetch(by_hand=False).encode()]
    assert list(Decoder().feed(b"".join(sent))) == [Fetch(True), Fetch(False)]


def test_a_bundle_keeps_its_modules_until_their_sources_change(tmp_path, monkeypatch, capsys):
    kernel = kernels.fetch(kernels.SERIES[0], print)
    directory = tmp_path / "a dir's name"

    def modules(*options):
        assert main(["bundle", "build", f"--dir={directory}", *options]) == 0
        with unpacked(bundles.answer(directory, Fetch(False), GuestAgent.INSTALL)) as bundle:
            return [os.path.split(name)[1] for name in bundle.getnames() if name.endswith(".ko")]

    assert modules(f"--kernel={kernel.headers.directory}") == [f"{kernel.release}.ko"]
    assert modules() == [f"{kernel.release}.ko"]
    monkeypatch.setattr(sources, "module_id", lambda: "another")
    assert modules() == []
    assert f"{kernel.release} is out of date" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        ("latest", "neither a release nor"),
        ("/", "has no kernel's headers"),
        ("0.1-x", "no headers"),
    ],
)
def test_a_bad_kernel_is_named_and_the_old_bundle_stays(tmp_path, capsys, kernel, complaint):
    (tmp_path / archive.NAME).write_text("old")
    assert main(["bundle", "build", f"--dir={tmp_path}", f"--kernel={kernel}"]) == 2
    assert complaint in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("fetch", "agent", "reason", "status"),
    [
        (Fetch(False), GuestAgent.PREINSTALLED, "memlego_agent=preinstalled", 0),
        (Fetch(True), GuestAgent.PREINSTALLED, "run 'memlego bundle build' there", 1),
    ],
)
def test_a_refusal_tells_the_guest_why_and_whether_to_ask_again(
    tmp_path, fetch, agent, reason, status
):
    with unpacked(bundles.answer(tmp_path, fetch, agent)) as bundle:
        script = bundle.extractfile("install").read()
    ran = subprocess.run(["sh"], input=script, capture_output=True, check=False)
    assert (ran.returncode, reason in ran.stderr.decode()) == (status, True)


def test_a_guest_that_does_not_read_its_bundle_costs_little_and_a_report_ends_it(tmp_path):
    async def scenario():
        guests, news = asyncio.Queue(), asyncio.Event()
        channel = Channel(news.set)
        serve = asyncio.start_unix_server(lambda *ends: guests.put_nowait(ends), tmp_path / "s")
        async with await serve, asyncio.timeout(30):
            await channel.connect(tmp_path / "s")
            reader, writer = await guests.get()
            channel.stream(bytes(archive.MAX_BYTES))
            assert channel._transport.get_write_buffer_size() <= 32 << 10
            await reader.readexactly(1 << 20)
            writer.write(wire.report())
            await news.wait()
            channel._transport.write_eof()
            return len(await reader.read())

    assert asyncio.run(scenario()) < 2 << 20


@pytest.mark.parametrize(
    "theirs", [{}, {"cloud-init": THEIRS}, {"cloud-init": [THEIRS, "#!/bin/sh"], "other": [1]}]
)
def test_vendor_data_is_merged_once_and_comes_out_again_whole(tmp_path, theirs):
    file, link = tmp_path / "vendor_data.json", tmp_path / "link"
    file.write_bytes(b"\xef\xbb\xbf" + json.dumps(theirs, indent=1).replace("\n", "\r\n").encode())
    file.chmod(0o640)
    link.symlink_to(file)
    assert vendordata.update(link)
    assert not vendordata.update(link)
    assert file.read_text().count("memlego-install") == 1
    assert vendordata.update(link, wanted=False)
    assert json.loads(file.read_text()) == theirs
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize("is_from_0_1", [False, True])
def test_vendor_data_of_many_parts_is_one_mime_message(is_from_0_1):
    nested = MIMEMultipart(_subparts=[MIMEText("#!/bin/sh\ntrue\n", "x-shellscript")]).as_string()
    theirs = ["#cloud-config\nfqdn: bücher.example\n", nested]
    document = vendordata.merged({"cloud-init": theirs + [vendordata.part()] * is_from_0_1})
    leaves = [p for p in message_from_string(document["cloud-init"]).walk() if not p.is_multipart()]
    texts = [each.get_payload(decode=True).decode() for each in leaves]
    assert texts == [theirs[0], "#!/bin/sh\ntrue\n", vendordata.part().partition("\n\n")[2]]
    assert leaves[-1].get_filename() == "memlego-install"
    assert vendordata.merged(document, wanted=False) == {"cloud-init": theirs}


def test_remove_makes_no_file_and_rewrites_none_that_lacks_our_part(tmp_path):
    with pytest.raises(NotFoundError, match=r"mistyped\.json does not exist"):
        vendordata.update(tmp_path / "mistyped.json", wanted=False)
    assert not any(tmp_path.iterdir())
    for text in ("", '{"name":"another file"}', "[1]"):
        (tmp_path / "other").write_text(text)
        assert not vendordata.update(tmp_path / "other", wanted=False)
        assert (tmp_path / "other").read_text() == text


@pytest.mark.parametrize(
    ("text", "complaint"), [(THEIRS, "is not JSON"), ('{"cloud-init": {"a": 1}}', "would not run")]
)
def test_vendor_data_that_cannot_be_merged_is_left_as_it_is(tmp_path, text, complaint):
    file = tmp_path / "vendor_data.json"
    file.write_text(text)
    with pytest.raises(InvalidError, match=complaint):
        vendordata.update(file)
    assert file.read_text() == text
