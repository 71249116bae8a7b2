import datetime
import io
import random
import zipfile

import openpyxl
import pytest

from forge.data import workbooks
from forge.data.config import DatasetConfig
from forge.data.datasets import load_rows
from forge.errors import DataError

HEADER = ["Question", "Answer"]


def book(*rows, **more_sheets):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for name, other_rows in more_sheets.items():
        sheet = workbook.create_sheet(name)
        for row in other_rows:
            sheet.append(row)
    return workbook


def saved(workbook, edit=lambda xml: xml):
    """The file's bytes. `edit` changes a sheet's XML, to store what only a spreadsheet program would."""
    original, edited = io.BytesIO(), io.BytesIO()
    workbook.save(original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, edit(source.read(name).decode()))
    return edited.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(workbook, **config):
        (tmp_path / "a.xlsx").write_bytes(workbook if isinstance(workbook, bytes) else saved(workbook))
        return load_rows(DatasetConfig(path=tmp_path / "a.xlsx", **config))

    return load


def pairs(dataset):
    return [(row.prompt, row.target) for row in dataset]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "000", "007"),
        ("007", "General", "007"),
        (1.1, "0.00", "1.10"),
        (4.0, "General", "4"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (123456789012, "General", "123456789012"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (-1234.5, '"$"#,##0.00_);("$"#,##0.00)', "($1,234.50)"),
        (0.75, "# ?/?", "3/4"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "d mmm yyyy", "1 Mar 2024"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),  # Excel's code for the system's own format
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_is_read_as_it_is_displayed(load, value, number_format, shown):
    workbook = book(HEADER, ["q", value])
    workbook.active["B2"].number_format = number_format
    assert pairs(load(workbook)) == [("q", shown)]


def test_a_workbook_gives_the_same_rows_as_its_csv(load, tmp_path):
    workbook = book(["Quiz of May"], [], [None, *HEADER], [None, "a", 1], [], [None, "b", 2])
    workbook.active["XFD1048576"].number_format = "0.00"
    dataset = load(workbook)
    (tmp_path / "a.csv").write_text("Question,Answer\na,1\nb,2\n")
    assert dataset.fingerprint == load_rows(DatasetConfig(path=tmp_path / "a.csv")).fingerprint
    assert dataset[1].source.endswith("a.xlsx:6")


def test_a_formula_gives_its_stored_result(load):
    workbook = book(HEADER, ["q", "=6*7"])
    with pytest.raises(DataError, match=r"a.xlsx:2: the formula in B2 has never been calculated"):
        load(workbook)
    calculated = saved(
        workbook, lambda xml: xml.replace("<v />", "<v>42</v>").replace("<v></v>", "<v>42</v>")
    )
    assert pairs(load(calculated)) == [("q", "42")]


def test_an_error_is_never_an_answer(load):
    with pytest.raises(DataError, match=r"a.xlsx:3: B3 shows the error #DIV/0!"):
        load(book(HEADER, ["a", 1], ["b", "#DIV/0!"]))


def test_a_cell_merged_over_rows_belongs_to_each(load):
    workbook = book(["Schema", *HEADER], ["t(a)", "q1", 1], [None, "q2", 2], [None, "q3", 3])
    workbook.active.merge_cells("A2:A3")
    dataset = load(workbook, prompt_template="{Schema}: {Question}")
    assert [row.prompt for row in dataset] == ["t(a): q1", "t(a): q2", ": q3"]


def test_the_sheet_is_chosen_only_where_there_is_no_doubt(load, caplog):
    workbook = book(["Read me first"], train=[HEADER, ["a", 1]], test=[HEADER, ["b", 2]])
    with pytest.raises(DataError, match=r"Set `sheet` to one of \['train', 'test'\]"):
        load(workbook)
    with pytest.raises(DataError, match=r"no sheet 'tset'. Did you mean 'test'"):
        load(workbook, sheet="tset")
    workbook["train"].sheet_state = "hidden"
    assert pairs(load(workbook)) == [("b", "2")]
    assert "reading the sheet 'test', and not ['Sheet', 'train']" in caplog.text
    assert pairs(load(workbook, sheet="train")) == [("a", "1")]


def test_hidden_rows_are_read_and_reported(load, caplog):
    workbook = book(HEADER, ["a", 1], ["b", 2])
    workbook.active.row_dimensions[2].hidden = True
    assert len(load(workbook)) == 2 and "has hidden rows" in caplog.text


def test_a_workbook_is_limited_by_its_unpacked_size(load, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(DataError, match="unpacks to over the limit"):
        load(book(HEADER, ["a" * 20_000, 1]))


def test_damaged_workbooks_load_or_raise_data_error(load):
    rng, data = random.Random(0), saved(book(HEADER, ["a", 1]))
    for _ in range(40):
        damaged = bytearray(data)
        damaged[rng.randrange(4, len(data))] ^= 0xFF
        try:
            assert pairs(load(bytes(damaged))) == [("a", "1")]
        except DataError as error:
            assert "a.xlsx" in str(error)
