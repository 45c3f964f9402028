# SPDX-License-Identifier: Apache-2.0
import pytest

from memlego_plugin.host.libvirt.merge_xml import merge, nearest, same


def domain(memory=1, devices="ab", rest=""):
    disks = "".join(f"<disk name='{name}'/>" for name in devices)
    return f"<domain><memory>{memory}</memory>{rest}<devices>{disks}</devices></domain>"


def test_layout_makes_no_difference_and_the_order_of_disks_does():
    assert same("<a x='1' y='2'><b/><c>1</c></a>", '<!-- -->\n<a y="2" x="1">\n<c>1</c> <b/></a>')
    assert not same(domain(devices="ab"), domain(devices="ba"))


@pytest.mark.parametrize(
    ("earlier", "later", "merged"),
    [
        (domain(2), domain(devices="abc"), domain(2, "abc")),
        (domain(2), domain(3), domain(3)),
        (domain(devices="bc"), domain(devices="abd"), domain(devices="bdc")),
        (domain(devices="abc"), domain(2, "abc"), domain(2, "abc")),
        (domain(rest="<title>x</title>"), domain(2), domain(2, rest="<title>x</title>")),
        (domain(rest="<a>1</a>"), domain(rest="<a>2</a>"), domain(rest="<a>2</a>")),
        (
            domain(rest="<metadata><a/></metadata>"),
            domain(rest="<metadata><b/></metadata>"),
            domain(rest="<metadata><a/><b/></metadata>"),
        ),
    ],
    ids=range(7),
)
def test_both_edits_stay_and_the_later_wins_a_conflict(earlier, later, merged):
    assert same(merge(domain(), earlier, later), merged)


def test_two_new_devices_do_not_share_an_address():
    def with_device(tag):
        device = f"<{tag}><address type='pci' bus='0x00' slot='0x05'/></{tag}>"
        return domain().replace("</devices>", f"{device}</devices>")

    merged = merge(domain(), with_device("rng"), with_device("shmem"))
    assert [merged.count(tag) for tag in ("<rng", "<shmem", "<address")] == [1, 1, 1]


def test_our_version_is_told_from_those_before_and_after_it():
    ours = domain(devices="abc", rest="<added-by-libvirt/>")
    assert nearest(domain(devices="abc"), [domain(2), ours, ours.replace(">1<", ">2<")]) == 1
    assert nearest(domain(devices="a"), [domain(devices="abc"), domain(devices="a")]) == 1
