"""`caption --format txt` and `--format xmp`, among the captions that people wrote."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from memcap_ray import runtime
from memcap_ray.bulk import sidecars
from memcap_ray.bulk.appending import appended
from memcap_ray.data.importer import import_dataset
from tests import support
from tests.bulk.conftest import AWKWARD
from tests.data.test_library import exiftool, photo, takeout, xmp


def tags(sidecar):
    return json.loads(exiftool("-json", "-validate", "-warning", "-XMP:all", sidecar))[0]


def texts(library):
    return [
        file.read_text().strip() if (file := image.with_suffix(".txt")).exists() else None for image in library.images
    ]


def visible_files():
    return {file: file.read_bytes() for file in Path("photos").rglob("*") if file.is_file() and "/." not in str(file)}


@pytest.mark.parametrize(
    ("existing", "second"),
    [("skip", "\ufeffmine, 1girl\r\nnotes\r\n"), ("overwrite", "{}\n"), ("append", "mine, 1girl, {}\nnotes\n")],
)
def test_text_files_are_skipped_overwritten_or_appended_to_once(library, existing, second):
    images = visible_files()
    Path("photos/b & é.txt").write_bytes("\ufeffmine, 1girl\r\nnotes\r\n".encode())
    for _ in range(2):
        result = library.run("txt", "--existing", existing)
        written = [image.with_suffix(".txt").read_bytes().decode() for image in library.images]
        assert written == [f"{AWKWARD}\n", second.format(library.said[1]), f"{library.said[2]}\n"]
    assert "0 captioned, 3 skipped" in result.out and images.items() < visible_files().items()


@pytest.mark.parametrize("format", ["txt", "xmp"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("B & É.TXT", "Mine".encode("utf-16")),
        (unicodedata.normalize("NFD", "b & é.png.caption"), b"Mine"),
        ("b & é.XMP", xmp("Mine").encode()),
        ("b & é.png.supplemental-metadata.json", json.dumps(takeout("b & é.png", "Mine")).encode()),
        ("b & é.png", photo("JPEG", xmp=xmp("Mine").encode())),
    ],
    ids=["txt", "caption", "xmp", "takeout", "inside"],
)
def test_no_caption_that_import_would_read_is_hidden(library, format, name, content):
    Path("photos", name).write_bytes(content)
    assert library.run(format).code == 0
    if content.startswith(b"\xff\xfe"):
        assert Path("photos", name).read_bytes() == content
        Path("photos", name).write_text("Mine")
    captions = [example.captions for example in import_dataset("photos", "dataset").examples()]
    assert captions == [[AWKWARD], ["Mine"], [library.said[2]]]
    assert not Path("photos/b & é.txt").exists()
    assert all(tags(file).get("Description", "Mine") == "Mine" for file in Path("photos").glob("b *.[xX][mM][pP]"))


@pytest.mark.parametrize("existing", ["skip", "append"])
def test_a_rerun_renews_what_memcap_wrote_and_nobody_has_changed(library, existing):
    Path("photos/a.txt").write_text("trigger")
    library.run("txt", "--existing", existing)
    Path("photos/deep/c.txt").write_text("Checked.")
    library.captioner.correct_many(library.images, ["One", "Two", "Three"])
    library.run("txt", "--existing", existing)
    wanted = {"skip": ["trigger", "Two", "Checked."], "append": ["trigger, One", "Two", "Checked. Three"]}
    assert texts(library) == wanted[existing]
    assert not any(b"Two" in file.read_bytes() for file in Path("photos").rglob(".*/*"))


def test_text_that_a_person_puts_back_is_theirs(library):
    library.run("txt")
    library.captioner.correct(library.images[1], "Two")
    library.run("txt")
    Path("photos/b & é.txt").write_text(f"{library.said[1]}\n")
    library.captioner.correct(library.images[1], "Three")
    library.run("txt")
    assert texts(library)[1] == library.said[1]


def test_an_xmp_field_is_renewed_though_a_library_has_rated_the_photo(library):
    library.run("xmp")
    exiftool("-overwrite_original", "-Rating=4", "-AltTextAccessibility=Mine", sidecar := "photos/b & é.png.xmp")
    library.captioner.correct(library.images[1], "Two")
    library.run("xmp")
    assert tags(sidecar).items() >= {"Description": "Two", "AltTextAccessibility": "Mine", "Rating": 4}.items()


def test_memcaps_text_gives_way_to_a_caption_that_a_person_adds_later(library):
    library.run("txt"), library.run("xmp")
    exiftool("-overwrite_original", "-XMP:Description=Mine", library.images[1])
    assert [example.captions for example in import_dataset("photos", "dataset").examples()][1] == ["Mine"]
    library.run("txt"), library.run("xmp")
    assert texts(library)[1] is None and "Description" not in tags("photos/b & é.png.xmp")


@pytest.mark.parametrize("stage", ["captioning", "writing"])
def test_a_killed_job_goes_on_from_where_it_was(library, monkeypatch, stage):
    def two_images(worker, batches, real=runtime._map_here):
        yield from real(worker, [batches[0].slice(0, 2)])
        raise KeyboardInterrupt

    def two_files(file, contents, real=sidecars._write):
        real(file, contents)
        if len(list(Path("photos").rglob("*.txt"))) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(
            *{"captioning": (runtime, "_map_here", two_images), "writing": (sidecars, "_write", two_files)}[stage]
        )
        assert library.run("txt", "--existing", "overwrite").code
    (draft := Path("photos/deep/.c.txt.0123abcd.draft")).touch()
    assert "1 captioned, 2 skipped" in library.run("txt", "--existing", "overwrite").out
    assert texts(library) == library.said and not draft.exists()


def test_a_sidecar_keeps_its_mode_and_its_link(library):
    Path("photos/a.txt").touch(0o600)
    Path("kept.txt").write_text("Mine")
    Path("photos/b & é.txt").symlink_to("../kept.txt")
    library.run("txt", "--existing", "append")
    assert (Path("photos/a.txt").stat().st_mode & 0o777, texts(library)[0]) == (0o600, AWKWARD)
    assert Path("photos/b & é.txt").is_symlink() and Path("kept.txt").read_text() == f"Mine, {library.said[1]}\n"


def test_what_cannot_be_written_fails_alone_and_loses_nothing(library):
    shutil.copy(library.images[1], "photos/a.jpg")
    Path("photos/b & é.txt").write_bytes(b"caf\xe9")
    result = library.run("txt", "--existing", "append")
    assert result.code == 2 and "1 captioned, 0 skipped, 3 failed" in result.out
    assert "same file as another image's" in result.err and "not UTF-8" in result.err
    assert "the caption of a.jpg too" in library.run("txt", path="photos/a.png").err
    assert not Path("photos/a.txt").exists() and Path("photos/b & é.txt").read_bytes() == b"caf\xe9"


def test_no_image_table_or_shared_file_is_taken_for_a_sidecar(library, cli, own_bank):
    shutil.copy(library.images[0], "misnamed.txt")
    assert "it is the image itself" in library.run("txt", "--existing", "overwrite", path="misnamed.txt").err
    Path("photos/a.txt").write_text("image\na.png\n")
    flags = "--memory", own_bank, "--format", "txt", "--existing", "overwrite"
    assert "it is the table itself" in cli("caption", "--table", "photos/a.txt", *flags).err
    Path("photos/deep/c.txt").symlink_to("../a.txt")
    assert "2 failed" in cli("caption", "photos", *flags).out
    assert Path("photos/a.txt").read_text() == "image\na.png\n"
    assert Path("misnamed.txt").read_bytes() == library.images[0].read_bytes()


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_sidecar_is_left(library):
    Path("photos/a.txt").write_text("Mine")
    Path("photos/a.txt").chmod(0o444)
    assert "is read-only" in library.run("txt", "--existing", "append").err and texts(library)[0] == "Mine"


def test_exiftool_reads_the_description_and_alt_text_and_the_rest_is_kept(library):
    first, second, third = (f"{image}.xmp" for image in library.images)
    exiftool("-o", second, "-Description=Mine.", "-Description-de=Meins", "-Rating=4", "-Subject=dog")
    Path(third).write_text("<x:xmpmeta")
    result = library.run("xmp")
    assert result.code == 2 and "not valid XML" in result.err and Path(third).read_text() == "<x:xmpmeta"
    assert tags(first).items() >= {"Description": AWKWARD, "AltTextAccessibility": AWKWARD, "Validate": "OK"}.items()
    kept, said = {"Description-de": "Meins", "Rating": 4, "Subject": "dog", "Validate": "OK"}, library.said[1]
    for existing, description in (("skip", "Mine."), ("append", f"Mine. {said}"), ("overwrite", said)):
        library.run("xmp", "--existing", existing)
        assert tags(second).items() >= (kept | {"Description": description, "AltTextAccessibility": said}).items()


@pytest.mark.parametrize("field", ['dc:description="Mine"/>', "><dc:description>Mine</dc:description></r:Description>"])
def test_a_description_in_a_shorter_form_counts_too(library, field):
    (sidecar := Path("photos/a.png.xmp")).write_text(
        '<r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f'<r:Description r:about="" {field}</r:RDF>'.replace("r:", "rdf:").replace("xmlns:r=", "xmlns:rdf=")
    )
    library.run("xmp", "--existing", "append")
    assert (tags(sidecar)["Description"], tags(sidecar)["AltTextAccessibility"]) == (f"Mine, {AWKWARD}", AWKWARD)


def test_new_files_can_have_the_short_name(library):
    Path("photos/a.png.xmp").write_text(xmp(""))
    library.run("xmp-short")
    assert sorted(file.name for file in Path("photos").rglob("*.xmp")) == ["a.png.xmp", "b & é.xmp", "c.xmp"]


def as_a_library_shows(image):
    """Each field of the one sidecar that a library would choose, or else of the image file."""
    sidecar = [file for file in (Path(f"{image}.xmp"), image.with_suffix(".xmp")) if file.exists()][:1]
    fields = "-MWG:Description", "-MWG:Rating", "-MWG:Keywords"
    inside, *beside = json.loads(exiftool("-json", "-use", "MWG", *fields, image, *sidecar))
    return {name: value for name, value in (inside | (beside[0] if beside else {})).items() if name != "SourceFile"}


def check_a_default_run_keeps_what_exiftool_reads(run):
    owned = {
        "all inside.jpg": ["-MWG:Description=Our kite", "-Rating=5", "-MWG:Keywords=kites", "-MWG:Keywords=spring"],
        "iptc.jpg": ["-Caption-Abstract=Harbour", "-IPTC:Keywords=boats"],
        "exif.jpg": ["-EXIF:ImageDescription=Größe"],
        "rated.jpg": ["-Rating=2", "-Subject=tiles"],
        "short.xmp": ["-Description=Grandma", "-Rating=4", "-Subject=family"],
        "short rated.xmp": ["-Rating=3", "-Subject=dogs"],
        "long.jpg.xmp": ["-Description-de=Meins", "-Rating=1"],
    }
    Path("library").mkdir()
    images = [Path("library", f"{name.partition('.')[0]}.jpg") for name in owned]
    for image, (name, its_tags) in zip(images, owned.items(), strict=True):
        image.write_bytes(photo())
        exiftool("-overwrite_original", *its_tags, f"library/{name}")
    before = list(map(as_a_library_shows, images))
    assert run().code == 0
    for was, now in zip(before, map(as_a_library_shows, images), strict=True):
        assert was and was.items() <= now.items()
    assert all("Description" in as_a_library_shows(image) for image in images if "rated" in image.name)


def test_exiftool_reads_the_same_library_before_and_after_a_default_run(library):
    check_a_default_run_keeps_what_exiftool_reads(lambda: library.run("xmp", path="library"))


@pytest.mark.parametrize(
    ("theirs", "joined"),
    [
        *((end, f"{end} a dog") for end in ("新作！", "ما هذا؟", "Look:", 'He said "sit."', "यह है।", "trigger,")),
        ("Rex", "Rex, a dog"),
        ("Rex is a dog", "Rex is a dog"),
        ("pizza dog", "pizza dog, a dog"),
    ],
)
def test_a_sentence_is_appended_with_a_comma_only_where_one_belongs(theirs, joined):
    assert appended(theirs, "a dog", None)[0] == joined


def test_a_library_in_object_storage_is_protected_and_renewed(library, bucket):
    Path("photos/a.png").write_bytes(photo("JPEG", xmp=xmp("Mine").encode()))
    support.upload("photos", bucket)
    assert "2 captioned, 1 skipped" in library.run("txt", path=bucket).out
    library.captioner.correct(library.images[2], "Three")
    library.run("txt", path=bucket)
    captions = [example.captions for example in import_dataset(bucket, "dataset").examples()]
    assert captions == [["Mine"], [library.said[1]], ["Three"]]
