"""`caption --format coco` and `--format label-studio`, with the tools that read them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.bulk.conftest import AWKWARD

LABELLING = """<View>
  <Image name="image" value="$image"/>
  <TextArea name="caption" toName="image" editable="true" maxSubmissions="1"/>
</View>"""


def test_pycocoevalcap_and_memcap_score_the_coco_file_alike(library, cli):
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
    from pycocotools.coco import COCO

    names = {9: "COCO_val2014_000000000009.png", 25: "000000000025.png", 30: "000000000030.png"}
    Path("val").mkdir()
    for image, name in zip(library.images, names.values(), strict=True):
        shutil.copy(image, f"val/{name}")
    Path("val/cut.png").write_bytes(b"no picture")
    texts = {9: "a shoe", 25: library.said[1], 30: f"{library.said[2]} today"}

    def references(file_names):
        images = [{"id": id, "file_name": name} for id, name in zip(names, file_names, strict=True)]
        rows = [{"id": id, "image_id": id, "caption": text} for id, text in texts.items()]
        Path("truth.json").write_text(json.dumps({"info": {}, "images": images, "annotations": rows}))

    def score(file):
        return json.loads(cli("score", file, "truth.json", "--json", "--no-meteor").out)["CIDEr"]

    references(names.values())
    library.run("coco", "--out", "val.json", path="val")
    said = (truth := COCO("truth.json")).loadRes("val.json")
    assert [said.imgToAnns[id][0]["caption"] for id in names] == library.said
    theirs, _ = Cider().compute_score(
        *(PTBTokenizer().tokenize({id: coco.imgToAnns[id] for id in names}) for coco in (truth, said))
    )
    assert theirs > 0 and score("val.json") == pytest.approx(100 * theirs, abs=0.01)

    references(str(image.relative_to("photos")) for image in library.images)
    library.run("coco", "--out", "by-name.json")
    assert score("by-name.json") == score("val.json")
    flags = "--images", "photos", "--format", "coco", "--out", "by-table.json"
    cli("caption", "--table", "truth.json", "--memory", "memory", *flags)
    assert [result["image_id"] for result in json.loads(Path("by-table.json").read_text())] == list(names)


def test_two_images_with_one_coco_number_both_get_a_result(library, cli):
    names = ["photos/000000000009.png", "photos/deep/000000000009.png"]
    for image, name in zip(library.images, names, strict=False):
        shutil.copy(image, name)
    Path("table.csv").write_text("\n".join(["image", *names, names[0]]))
    cli("caption", "--table", "table.csv", "--memory", "memory", "--format", "coco", "--out", "out.json")
    exported = [(result["image_id"], result["caption"]) for result in json.loads(Path("out.json").read_text())]
    assert exported == [(9, library.said[0]), (names[1], library.said[1])]


@pytest.mark.parametrize("name", ["truth.json", "truth.jsonl"])
def test_an_id_stays_a_number_or_text_as_the_table_has_it(library, cli, name):
    ids = ["123", 45, 10**17]
    images = [{"id": id, "file_name": str(image)} for id, image in zip(ids, library.images, strict=True)]
    coco = json.dumps({"images": images, "annotations": [{"image_id": id, "caption": "A shoe"} for id in ids]})
    Path(name).write_text(coco if name == "truth.json" else "\n".join(map(json.dumps, images)))
    cli("caption", "--table", name, "--memory", "memory", "--format", "coco", "--out", "out.json")
    assert [result["image_id"] for result in json.loads(Path("out.json").read_text())] == ids


def test_label_studios_second_round_has_the_first_ones_version(library):
    library.run("label-studio", "--out", "first.json")
    library.captioner.correct(library.images[1], "Fixed")
    library.run("label-studio", "--out", "second.json")
    tasks = [task for name in ("first.json", "second.json") for task in json.loads(Path(name).read_text())]
    assert {task["predictions"][0]["model_version"] for task in tasks} == {"memcap"}


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl", "out.parquet"])
def test_score_takes_each_table_and_any_source_of_references(library, cli, name):
    Path("photos/cut.png").write_bytes(b"no picture")
    cli("caption", "photos", "--memory", "memory", "--out", name)
    texts = ["a shoe", library.said[1], f"{library.said[2]} today"]
    names = [str(image.relative_to("photos")) for image in library.images]
    annotations = [{"image_id": id, "caption": text} for id, text in enumerate(texts)]
    Path("truth.json").write_text(json.dumps({"annotations": annotations}))
    Path("said.json").write_text(
        json.dumps([{"image_id": id, "caption": text} for id, text in enumerate(library.said)])
    )
    rows = [f"C:\\shop\\photos\\{image.upper()};{text}" for image, text in zip(names, texts, strict=True)]
    Path("titles.csv").write_bytes("\r\n".join(["Bild;Titel", *rows]).encode("cp1252"))
    for image, text in zip(library.images, texts, strict=True):
        image.with_suffix(".txt").write_text(text)
    cli("data", "import", "photos", "--out", "dataset")

    def score(*arguments):
        result = cli("score", *arguments, "--json", "--no-meteor")
        assert result.code == 0, result.err
        return json.loads(result.out)

    wanted = score("said.json", "truth.json")
    assert score(name, "photos") == score(name, "dataset") == wanted
    assert score(name, "titles.csv", "--caption-column", "Titel", "--encoding", "cp1252") == wanted


@pytest.mark.parametrize("export", ["json", "csv"])
def test_label_studio_accepts_the_tasks_and_its_export_goes_back_in(library, cli, own_bank, export):
    from label_studio_sdk.converter import Converter
    from label_studio_sdk.label_interface import LabelInterface

    guide = (Path(__file__).parents[2] / "docs/guides/captioning.md").read_text()
    assert LABELLING in guide and not library.run("label-studio", "--out", "tasks.json").code
    tasks, interface = json.loads(Path("tasks.json").read_text()), LabelInterface(LABELLING)
    for task in tasks:
        assert interface.validate_task({"data": task["data"]}) and interface.validate_prediction(*task["predictions"])
    boxes = [task["predictions"][0]["result"][0] for task in tasks]
    assert [box["value"]["text"] for box in boxes] == [[caption] for caption in library.said]
    assert not interface.validate_prediction({**tasks[0]["predictions"][0], "result": [{**boxes[0], "from_name": "x"}]})

    reviews = [[boxes[0]], [{**boxes[1], "value": {"text": ["Fixed, <again>"]}}], None]
    for id, (task, result) in enumerate(zip(tasks, reviews, strict=True), 1):
        annotation = {"id": id, "result": result, "was_cancelled": False, "completed_by": 1}
        task |= {"id": id, "annotations": [annotation] if result else []}
    Path("export.json").write_text(json.dumps(tasks))
    if export == "csv":
        Converter(LABELLING, ".").convert("export.json", "export.csv", "CSV", is_dir=False)
    result = cli("memory", "correct", own_bank, "--table", f"export.{export}")
    assert "1 corrected, 2 left out" in result.out, result.err
    assert library.captioner.caption(library.images) == [AWKWARD, "Fixed, <again>", library.said[2]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["csv"], "one of txt, xmp, xmp-short, coco, label-studio"),
        (["txt", "--out", "a.csv"], "beside each image"),
        (["txt", "--existing", "keep"], "skip, overwrite or append"),
        (["xmp", "--evidence"], "no place for --evidence"),
        (["coco"], "add --out"),
        (["coco", "--out", "photos/a.png", "--overwrite"], "must name a .json file"),
        (["label-studio", "--out", "a.json", "--existing", "append"], "--existing is for"),
    ],
)
def test_flags_that_do_not_go_together_are_named(library, flags, message):
    result = library.run(*flags)
    assert result.code == 2 and message in result.err
