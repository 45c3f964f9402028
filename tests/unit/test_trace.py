# SPDX-License-Identifier: Apache-2.0
"""Reading a trace in the Grid Workloads Archive's format, and the stand-in for one."""

import pytest

from memlego_plugin.errors import InvalidError
from tests.bench import trace
from tests.bench.trace import Machine

HEADER = "Timestamp [ms];\tMemory capacity provisioned [KB];\tMemory usage [KB]"
GIB = 1 << 20


def text(*rows, header=HEADER):
    lines = (f"{300 * index};\t{size};\t{use}" for index, (size, use) in enumerate(rows))
    return "\n".join([header, *lines, ""])


def load(directory, *texts):
    for index, each in enumerate(texts):
        (directory / f"{index}.csv").write_bytes(each.encode())
    return trace.load(directory)


PLAIN = text((GIB, GIB / 4), (GIB, GIB / 2))
FORMS = {
    "plain": PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "upper case": PLAIN.upper(),
    "blank lines": PLAIN + "\n \t\n",
    "no last newline": PLAIN.rstrip(),
    "BOM, and another order": "\ufeffMemory usage [KB];Memory capacity provisioned [KB]\n"
    f"{GIB / 4};{GIB}\n{GIB / 2};{GIB}\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_the_same_machine(tmp_path, form):
    assert load(tmp_path, FORMS[form]) == [Machine(1024, (0.25, 0.5))]


def test_a_machine_is_idle_while_its_size_is_zero(tmp_path):
    assert load(tmp_path, text((0, 5), (GIB, GIB / 2))) == [Machine(1024, (0, 0.5))]


def test_a_resized_machine_has_its_largest_size_and_uses_the_same_part_of_it(tmp_path):
    rows = (GIB, GIB / 2), (4 * GIB, GIB), (2 * GIB, 3 * GIB)
    assert load(tmp_path, text(*rows)) == [Machine(4096, (0.5, 0.25, 1))]


def test_a_short_file_is_kept_and_one_without_memory_is_left_out(tmp_path):
    machines = load(tmp_path, "", text(), text((0, 0)), text((GIB, 0)), PLAIN)
    assert [machine.active for machine in machines] == [(0,), (0.25, 0.5)]


def test_files_are_found_in_folders_below_and_others_are_ignored(tmp_path):
    (tmp_path / "2013-8").mkdir()
    (tmp_path / "2013-8/1.CSV").write_text(PLAIN)
    (tmp_path / "README").write_text("not a machine")
    assert len(trace.load(tmp_path)) == 1


def test_a_folder_without_machines_is_refused(tmp_path):
    with pytest.raises(InvalidError, match="has no machine"):
        load(tmp_path, "")
    with pytest.raises(InvalidError, match="has no machine"):
        trace.load(tmp_path / "missing")


@pytest.mark.parametrize("bad", ["many", "", "1,5", "nan", "inf", "-1"])
def test_a_bad_number_is_refused_with_its_file_and_line(tmp_path, bad):
    for row in ((bad, 0), (GIB, bad)):
        with pytest.raises(InvalidError, match=r"1\.csv', line 3: "):
            load(tmp_path, PLAIN, text((GIB, 0), row, (GIB, 0)))


def test_a_missing_column_or_field_is_refused_with_its_line(tmp_path):
    with pytest.raises(InvalidError, match=r"line 1: .*memory usage"):
        load(tmp_path, text((GIB, 0), header=HEADER.replace("usage", "use")))
    with pytest.raises(InvalidError, match="line 4: "):
        load(tmp_path, PLAIN + "600;\t1024\n")


def test_the_stand_in_depends_only_on_its_seed():
    machines = trace.load(None)
    assert machines == trace.stand_in(0) != trace.stand_in(1)
    assert all(0 <= min(each.active) <= max(each.active) <= 1 for each in machines)
