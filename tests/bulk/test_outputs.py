"""`caption --format`, with the tools that read each format."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from memcap_ray import Captioner
from memcap_ray.bulk.sidecars import Sidecars
from memcap_ray.cluster.jobs import captioning

AWKWARD = """A <b> & "c" 's 红色的鞋 ]]>"""
LABELLING = """<View>
  <Image name="image" value="$image"/>
  <TextArea name="caption" toName="image" editable="true" maxSubmissions="1"/>
</View>"""


@pytest.fixture
def job(model, own_bank, files, cli, tmp_path, monkeypatch):
    """Three images in photos/, of which the first has an awkward correction."""
    monkeypatch.chdir(tmp_path)
    images = [Path("photos") / name for name in ("a.png", "b & é.png", "deep/c.png")]
    images[2].parent.mkdir(parents=True)
    for file, image in zip(files, images, strict=False):
        shutil.copy(file, image)
    (captioner := Captioner.load(model.source, own_bank)).correct(images[0], AWKWARD)
    before = [image.read_bytes() for image in images]
    yield SimpleNamespace(
        images=images,
        said=captioner.caption(images),
        captioner=captioner,
        run=lambda *flags, path="photos": cli("caption", path, "--memory", own_bank, "--format", *flags),
    )
    assert [image.read_bytes() for image in images] == before


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        pytest.skip("ExifTool is not installed: see .ci/run")
    return subprocess.run(["exiftool", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def tags(sidecar):
    return json.loads(exiftool("-json", "-validate", "-warning", "-XMP:all", sidecar))[0]


@pytest.mark.parametrize(
    ("flags", "second"),
    [([], "\ufeffmine, 1girl\r\nnotes\r\n"), (["overwrite"], "{}\n"), (["append"], "mine, 1girl, {}\nnotes\n")],
)
def test_text_files_are_skipped_overwritten_or_appended_to_once(job, flags, second):
    Path("photos/b & é.txt").write_bytes("\ufeffmine, 1girl\r\nnotes\r\n".encode())
    for _ in range(2):
        result = job.run("txt", *(["--existing", *flags] if flags else []))
        texts = [image.with_suffix(".txt").read_bytes().decode() for image in job.images]
        assert texts == [f"{AWKWARD}\n", second.format(job.said[1]), f"{job.said[2]}\n"]
    assert ("3 captioned" if flags else "0 captioned, 3 skipped") in result.out
    assert not list(Path("photos").glob(".*"))


def test_a_killed_job_goes_on_from_where_it_was(job, monkeypatch):
    def killed(worker, batches, on_ray, real=captioning.run_on_pool):
        yield from real(worker, [batches[0].slice(0, 2)], on_ray)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(captioning, "run_on_pool", killed)
        assert job.run("txt", "--existing", "overwrite").code
    assert len(list(Path("photos").rglob("*.txt"))) == 2
    assert "1 captioned, 2 skipped" in job.run("txt", "--existing", "overwrite").out
    assert [image.with_suffix(".txt").read_text().strip() for image in job.images] == job.said


def test_what_cannot_be_written_fails_alone_and_loses_nothing(job):
    shutil.copy(job.images[1], "photos/a.jpg")
    Path("photos/b & é.txt").write_bytes(b"caf\xe9")
    result = job.run("txt", "--existing", "append")
    assert result.code == 2 and "1 captioned, 0 skipped, 3 failed" in result.out
    assert "another image has the same name" in result.err and "not UTF-8" in result.err
    assert not Path("photos/a.txt").exists() and Path("photos/b & é.txt").read_bytes() == b"caf\xe9"
    shutil.copy(job.images[0], "misnamed.txt")
    assert "it is the image itself" in job.run("txt", "--existing", "overwrite", path="misnamed.txt").err
    assert Path("misnamed.txt").read_bytes() == job.images[0].read_bytes()


def test_exiftool_reads_the_description_and_alt_text_and_the_rest_is_kept(job):
    first, second, third = (f"{image}.xmp" for image in job.images)
    exiftool("-o", second, "-Description=Mine.", "-Description-de=Meins", "-Rating=4", "-Subject=dog")
    Path(third).write_text("<x:xmpmeta")
    result = job.run("xmp")
    assert result.code == 2 and "not valid XML" in result.err and Path(third).read_text() == "<x:xmpmeta"
    found = tags(first)
    assert (found["Description"], found["AltTextAccessibility"], found["Validate"]) == (AWKWARD, AWKWARD, "OK")
    kept, said = {"Description-de": "Meins", "Rating": 4, "Subject": "dog", "Validate": "OK"}, job.said[1]
    for existing, description in (("skip", "Mine."), ("append", f"Mine. {said}"), ("overwrite", said)):
        job.run("xmp", "--existing", existing)
        assert tags(second).items() >= (kept | {"Description": description, "AltTextAccessibility": said}).items()
    assert "0 captioned, 2 skipped" in job.run("xmp").out


@pytest.mark.parametrize("field", ['dc:description="Mine"/>', "><dc:description>Mine</dc:description></r:Description>"])
def test_a_description_in_a_shorter_form_counts_too(tmp_path, field):
    (sidecar := tmp_path / "a.jpg.xmp").write_text(
        '<r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f'<r:Description r:about="" {field}</r:RDF>'.replace("r:", "rdf:").replace("xmlns:r=", "xmlns:rdf=")
    )
    Sidecars("xmp", "append").store(SimpleNamespace(location=str(tmp_path / "a.jpg")), {"caption": "a dog"})
    assert (tags(sidecar)["Description"], tags(sidecar)["AltTextAccessibility"]) == ("Mine, a dog", "a dog")


def test_pycocoevalcap_and_memcap_score_the_coco_file_alike(job, cli):
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
    from pycocotools.coco import COCO

    names = {9: "COCO_val2014_000000000009.png", 25: "000000000025.png", 30: "000000000030.png"}
    Path("val").mkdir()
    for image, name in zip(job.images, names.values(), strict=True):
        shutil.copy(image, f"val/{name}")
    Path("val/cut.png").write_bytes(b"no picture")
    texts = {9: "a shoe", 25: job.said[1], 30: f"{job.said[2]} today"}

    def references(file_names):
        images = [{"id": id, "file_name": name} for id, name in zip(names, file_names, strict=True)]
        rows = [{"id": id, "image_id": id, "caption": text} for id, text in texts.items()]
        Path("truth.json").write_text(json.dumps({"info": {}, "images": images, "annotations": rows}))

    def score(file):
        return json.loads(cli("score", file, "truth.json", "--json", "--no-meteor").out)["CIDEr"]

    references(names.values())
    job.run("coco", "--out", "val.json", path="val")
    said = (truth := COCO("truth.json")).loadRes("val.json")
    assert [said.imgToAnns[id][0]["caption"] for id in names] == job.said
    theirs, _ = Cider().compute_score(
        *(PTBTokenizer().tokenize({id: one.imgToAnns[id] for id in names}) for one in (truth, said))
    )
    assert theirs > 0 and score("val.json") == pytest.approx(100 * theirs, abs=0.01)

    references(str(image.relative_to("photos")) for image in job.images)
    job.run("coco", "--out", "by-name.json")
    assert score("by-name.json") == score("val.json")
    flags = "--images", "photos", "--format", "coco", "--out", "by-table.json"
    cli("caption", "--table", "truth.json", "--memory", "memory", *flags)
    assert [one["image_id"] for one in json.loads(Path("by-table.json").read_text())] == list(names)


def test_two_images_with_one_coco_number_both_get_a_result(job, cli):
    names = ["photos/000000000009.png", "photos/deep/000000000009.png"]
    for image, name in zip(job.images, names, strict=False):
        shutil.copy(image, name)
    Path("table.csv").write_text("\n".join(["image", *names, names[0]]))
    cli("caption", "--table", "table.csv", "--memory", "memory", "--format", "coco", "--out", "out.json")
    found = [(one["image_id"], one["caption"]) for one in json.loads(Path("out.json").read_text())]
    assert found == [(9, job.said[0]), (names[1], job.said[1])]


@pytest.mark.parametrize("export", ["json", "csv"])
def test_label_studio_accepts_the_tasks_and_its_export_goes_back_in(job, cli, own_bank, export):
    from label_studio_sdk.converter import Converter
    from label_studio_sdk.label_interface import LabelInterface

    guide = (Path(__file__).parents[2] / "docs/guides/captioning.md").read_text()
    assert LABELLING in guide and not job.run("label-studio", "--out", "tasks.json").code
    tasks, interface = json.loads(Path("tasks.json").read_text()), LabelInterface(LABELLING)
    for task in tasks:
        assert interface.validate_task({"data": task["data"]}) and interface.validate_prediction(*task["predictions"])
    boxes = [task["predictions"][0]["result"][0] for task in tasks]
    assert [box["value"]["text"] for box in boxes] == [[one] for one in job.said]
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
    assert job.captioner.caption(job.images) == [AWKWARD, "Fixed, <again>", job.said[2]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["csv"], "one of txt, xmp, coco, label-studio"),
        (["txt", "--out", "a.csv"], "beside each image"),
        (["txt", "--existing", "keep"], "skip, overwrite or append"),
        (["xmp", "--evidence"], "no place for --evidence"),
        (["coco"], "add --out"),
        (["coco", "--out", "photos/a.png", "--overwrite"], "must name a .json file"),
        (["label-studio", "--out", "a.json", "--existing", "append"], "--existing is for"),
    ],
)
def test_flags_that_do_not_go_together_are_named(job, flags, message):
    result = job.run(*flags)
    assert result.code == 2 and message in result.err
