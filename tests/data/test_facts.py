"""A row's other columns, kept as its image's facts."""

import json

import pyarrow as pa
import pytest

from memcap_ray.bulk.tables import read_table
from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import SCHEMA, Dataset, export_lines
from memcap_ray.data.importer import import_dataset
from memcap_ray.memory.settings import Fact
from tests.data.test_containers import parquet
from tests.data.test_exports import sheet_of
from tests.data.test_tables import text, workbook

HEADER = ["id", "file_name", "Brand Name", "caption", "price", "stock", "split"]
ROWS = [[1, "a.jpg", "Crème & Co", "A mug", 9.99, 3, "train"], [2, "b.jpg", None, "A cap", None, 0, "val"]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FACTS = [{"Brand Name": "Crème & Co", "price": "9.99", "stock": "3"}, {"stock": "0"}]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}
SOURCES = {
    "a.csv": text([HEADER, *ROWS]),
    "windows.csv": "\ufeff" + text([HEADER, *ROWS], delimiter=";", lineterminator="\r\n").replace(";;", ";NaN;"),
    "pandas.csv": text([[index, *row] for index, row in zip(["", 0, 1], [HEADER, *ROWS], strict=True)]),
    "a.tsv": text([HEADER, *ROWS], delimiter="\t"),
    "a.xlsx": workbook(a=[HEADER, *ROWS]),
    "a.parquet": parquet(**COLUMNS | {"price": pa.array(COLUMNS["price"], pa.float32()), "vector": [[1.0], [2.0]]}),
    "a.json": {"items": RECORDS},
    "a.jsonl": [
        {key: value for key, value in record.items() if value is not None} | {"box": [1]} for record in RECORDS
    ],
    "metadata.csv": text([HEADER, *ROWS]),
}


@pytest.fixture
def load(put, tmp_path):
    put("a.jpg"), put("b.jpg")
    return lambda name, content, **options: import_dataset(put(name, content), tmp_path / "out", name="shop", **options)


def facts(dataset):
    return [example.facts for example in dataset.examples()]


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_keeps_the_same_facts(load, name):
    dataset = load(name, SOURCES[name])
    assert facts(dataset) == FACTS and dataset.manifest.facts == list(FACTS[0])
    assert [example.facts for example in dataset.examples("val")] == FACTS[1:]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_facts_can_be_named_and_an_unknown_name_is_refused(load, name, tmp_path):
    with pytest.raises(InputError, match=r"no column 'colour' for --facts .* has 'Brand Name', 'price', 'stock'"):
        load(name, SOURCES[name], facts=["price", "colour"])
    assert not (tmp_path / "out").exists()
    assert facts(load(name, SOURCES[name], facts=["brand_name"])) == [{"Brand Name": "Crème & Co"}, {}]


def test_only_facts_change_the_fingerprint_and_the_main_table_is_as_it_was(load, tmp_path):
    bare = load("bare.csv", text([[row[0], row[1], row[3], row[6]] for row in [HEADER, *ROWS]])).manifest
    with_facts = load("a.csv", SOURCES["a.csv"])
    assert (with_facts.location / with_facts.manifest.table).read_table().schema == SCHEMA
    changed = load("a.csv", SOURCES["a.csv"].replace("9.99", "8.99")).manifest
    assert len({bare.fingerprint, with_facts.manifest.fingerprint, changed.fingerprint}) == 3
    assert load("a.csv", SOURCES["a.csv"], facts=[]).manifest == bare
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [bare.table, "manifest.json"]


def test_the_group_is_kept_and_an_export_gives_the_same_dataset(load):
    dataset = load("a.csv", SOURCES["a.csv"], group_column="stock")
    examples, manifest = list(dataset.examples()), dataset.manifest
    assert [(example.group, example.facts) for example in examples] == [("3", FACTS[0]), ("0", FACTS[1])]
    again = load("export.jsonl", "".join(export_lines(dataset)))
    assert (list(again.examples()), again.manifest) == (examples, manifest)


def test_facts_stay_with_their_rows_across_batches(put, tmp_path):
    rows = [[f"{n}.jpg", "A cat", n if n > 8200 else ""] for n in range(8300)]
    import_dataset(put("a.csv", text([["image", "caption", "n"], *rows])), tmp_path / "out", no_images=True)
    kept = [(example.id, example.facts) for example in Dataset(tmp_path / "out").examples("val") if example.facts]
    assert kept and all(id == f"{known['n']}.jpg" for id, known in kept)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("image,caption,n,brand\na.jpg,One,1,\na.jpg,Two,2,Acme\na.jpg,Three,2,Acme", {"brand": "Acme"}),
        ("image,caption,Tag,Tag,model\na.jpg,One,x,y,M3", {"Tag": "x", "Tag (2)": "y", "model": "M3"}),
        (
            "image,brand,caption,error,model,bank_version,confidence,checksum\na.jpg,Acme,One,,f0,2,1,k0",
            {"brand": "Acme"},
        ),
        ("image,Model,caption,memcap_caption,memcap_model\na.jpg,M3,Theirs,Ours,f0", {"Model": "M3"}),
        (f"image,caption,body,brand\na.jpg,One,{'x' * 5001},Acme", {"brand": "Acme"}),
    ],
    ids=["rows that differ", "one name twice", "our output", "our output beside theirs", "too long"],
)
def test_what_is_no_fact_about_the_image(load, table, expected):
    assert facts(load("a.csv", table)) == [expected]


def test_a_caption_under_another_name_is_no_fact(load):
    study = {"id": "S1", "report": "Clear lungs.", "image_path": ["a.jpg"], "view": "PA"}
    assert facts(load("a.json", [study])) == [{"view": "PA"}]


def test_a_products_photos_share_its_facts_but_not_a_variants(load):
    header = ["Handle", "Title", "Vendor", "Option1 Value", "Image Src"]
    rows = [header, ["mug", "A mug", "Acme", "Red", "a.jpg"], ["mug", "", "", "Blue", "b.jpg"]]
    assert facts(load("a.csv", text(rows), caption_column="Title")) == [{"Handle": "mug", "Vendor": "Acme"}] * 2


def test_a_hidden_column_is_a_fact_only_if_it_is_named(load):
    def lay_out(sheet):
        sheet.column_dimensions["E"].hidden, sheet["E2"].number_format = True, '"$"0.000'

    book = sheet_of([HEADER, ROWS[0]], lay_out)
    assert facts(load("a.xlsx", book)) == [{"Brand Name": "Crème & Co", "stock": "3"}]
    assert facts(load("a.xlsx", book, facts=["price"])) == [{"price": "$9.990"}]


@pytest.mark.parametrize("columns", [{}, {"prefix": ["Brand Name"]}])
def test_each_image_of_a_table_to_caption_carries_its_rows_facts(put, columns):
    put("a.jpg"), put("b.jpg")
    known = [Fact(name=name, share=1) for name in FACTS[0]]
    files = read_table(str(put("a.csv", SOURCES["a.csv"])), None, columns, {}, known=known).files
    assert [file.facts for file in files] == FACTS and len(set(files)) == 2


def test_the_flag_adds_up_and_can_name_none(cli, put, tmp_path):
    put("a.jpg"), put("b.jpg")
    source, out = put("a.csv", SOURCES["a.csv"]), tmp_path / "out"
    cli("data", "import", source, "--out", out, "--facts", "stock,price", "--facts", "Brand Name")
    assert [json.loads(line)["facts"] for line in export_lines(Dataset(out))] == FACTS
    cli("data", "import", source, "--out", out, "--facts", "")
    assert facts(Dataset(out)) == [{}, {}]
