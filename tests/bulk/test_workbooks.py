"""`caption --table` on a workbook, which comes back as it was."""

import csv
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from tests.bulk.conftest import AWKWARD
from tests.data.test_tables import rezipped

OURS = ["caption", "error", "pinned", "model", "bank_version", "confidence", "unfamiliar", "truncated"]


def stock(change=None):
    book = openpyxl.Workbook()
    sheet, costs = book.active, book.create_sheet("Costs")
    rows = [
        ["Spring stock"],
        ["Brand", "Photo", "Cost", "Price"],
        ["Acme", "a.png", 4, "=C3*2"],
        [None, "b & é.png", 7, -3],
    ]
    for row in [*rows, [], ["Total", None, None, 5]]:
        sheet.append(row)
    sheet.merge_cells("A1:D1"), sheet.merge_cells("A3:A4")
    sheet["D2"].font, sheet["A3"].hyperlink = Font(bold=True), "https://example.com/acme"
    sheet["D3"].number_format = sheet["D4"].number_format = '"$"0.00'
    sheet["F3"].font = Font(italic=True)
    sheet.column_dimensions["C"].hidden = sheet.row_dimensions[4].hidden = True
    costs.append([1, "=A1+1"])
    (chart := BarChart()).add_data(Reference(costs, 1, 1, 2, 1))
    costs.add_chart(chart)
    costs.sheet_state = "hidden"
    if change:
        change(sheet)
    book.save(file := io.BytesIO())
    return rezipped(file.getvalue(), b"<f>C3*2</f><v></v>", b"<f>C3*2</f><v>8</v>")  # as a spreadsheet stores it


@pytest.fixture
def caption(library, cli, own_bank):
    def run(data, out="out.xlsx", *flags, name="stock.xlsx"):
        Path(name).write_bytes(data)
        return cli("caption", "--table", name, "--images", "photos", "--memory", own_bank, "--out", out, *flags)

    return run


def parts(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_all_but_our_columns_is_as_it_was(caption, library, cli, own_bank):
    library.captioner.correct(library.images[1], "=1+1 ring")
    assert caption(stock()).code == 0
    before, after = parts("stock.xlsx"), parts("out.xlsx")
    assert [name for name in before | after if before.get(name) != after.get(name)] == ["xl/worksheets/sheet1.xml"]
    old, new = (openpyxl.load_workbook(name).active for name in ("stock.xlsx", "out.xlsx"))
    for cell in (cell for row in old["A1:D6"] for cell in row):
        ours = new[cell.coordinate]
        assert (ours.value, ours.number_format, ours.font.b) == (cell.value, cell.number_format, cell.font.b)
    assert (new.merged_cells, new["A3"].hyperlink.target) == (old.merged_cells, "https://example.com/acme")
    assert new.column_dimensions["C"].hidden and new.row_dimensions[4].hidden
    assert openpyxl.load_workbook("out.xlsx", data_only=True).active["D3"].value == 8
    assert [cell.value for cell in new[2][4:12]] == OURS and new["E2"].font.b
    assert [(cell.value, cell.data_type) for (cell,) in new["E3:E4"]] == [(AWKWARD, "s"), ("=1+1 ring", "s")]

    Path("out.xlsx").write_bytes(rezipped(Path("out.xlsx").read_bytes(), b"=1+1 ring", b"Fixed"))
    assert (
        "1 corrected, 1 left out" in cli("memory", "correct", own_bank, "--table", "out.xlsx", "--images", "photos").out
    )
    assert library.captioner.caption(library.images[1]) == "Fixed"


def test_a_filter_and_a_table_take_in_our_columns_so_that_sorting_moves_them(caption):
    caption(stock(lambda sheet: setattr(sheet.auto_filter, "ref", "A2:D4")), "filter.xlsx")
    assert openpyxl.load_workbook("filter.xlsx").active.auto_filter.ref == "A2:O4"
    assert b"$A$2:$O$4" in parts("filter.xlsx")["xl/workbook.xml"]
    caption(stock(lambda sheet: sheet.add_table(Table(displayName="Stock", ref="A2:D4"))), "table.xlsx")
    table = (sheet := openpyxl.load_workbook("table.xlsx").active).tables["Stock"]
    assert (table.ref, table.autoFilter.ref, table.column_names) == (
        "A2:O4",
        "A2:O4",
        [cell.value for cell in sheet[2]],
    )


def test_our_columns_show_though_all_the_empty_ones_are_hidden(caption):
    caption(stock(lambda sheet: sheet.column_dimensions.group("E", "XFD", hidden=True)))
    columns = openpyxl.load_workbook("out.xlsx").active.column_dimensions.values()
    assert [(column.min, column.max) for column in columns if column.hidden] == [(3, 3), (16, 16_384)]


def test_a_hidden_column_keeps_its_name_and_is_in_no_other_output(caption):
    data = stock(lambda sheet: setattr(sheet["C2"], "value", "Model"))
    caption(data)
    assert openpyxl.load_workbook("out.xlsx").active["E2"].value == "memcap_caption"
    said = caption(data, "out.csv").err
    assert "hidden columns are left out: 'Model'" in said and "the links in 'Brand' are dropped" in said
    rows = [row[:3] for row in csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())]
    assert rows[:3] == [["Brand", "Photo", "Price"], ["Acme", "a.png", "$8.00"], ["Acme", "b & é.png", "-$3.00"]]
    caption(data, "tasks.json", "--format", "label-studio")
    fields = json.loads(Path("tasks.json").read_text())[0]["data"]
    assert "Model" not in fields and fields["Price"] == 8


def test_a_row_with_several_photos_puts_the_captions_on_a_sheet_of_their_own(caption, library, cli, own_bank):
    caption(stock(lambda sheet: setattr(sheet["B3"], "value", "a.png, deep/c.png")))
    assert parts("out.xlsx")["xl/worksheets/sheet1.xml"] == parts("stock.xlsx")["xl/worksheets/sheet1.xml"]
    book = openpyxl.load_workbook("out.xlsx")
    rows = [row[3:5] for row in book["memcap captions"].values]
    said = [("a.png", AWKWARD), ("deep/c.png", library.said[2]), ("b & é.png", library.said[1])]
    assert rows[:4] == [("image", "caption"), *said]
    book["memcap captions"]["E3"] = "Fixed"
    book.save("out.xlsx")
    assert (
        "1 corrected, 2 left out" in cli("memory", "correct", own_bank, "--table", "out.xlsx", "--images", "photos").out
    )
    assert library.captioner.caption(library.images) == [AWKWARD, library.said[1], "Fixed"]


def test_a_workbook_with_macros_keeps_its_suffix(caption):
    assert "must end in .xlsm" in caption(stock(), name="stock.xlsm").err
    assert caption(stock(), "out.xlsm", name="stock.xlsm").code == 0
