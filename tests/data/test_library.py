"""A photo library as a source of examples: captions in sidecars, in Google's export, and inside the image files."""

import io
import shutil
import subprocess
import unicodedata

import pillow_heif
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from memcap_ray.core.errors import InputError

WORDS = "Größe 红色, at the café"


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        pytest.skip("ExifTool is not installed: see .ci/run")
    return subprocess.run(["exiftool", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def photo(format="JPEG", **options):
    pillow_heif.register_heif_opener()
    Image.new("RGB", (16, 16), "red").save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def xmp(description, attributes=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">\n'
        f'<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" {attributes}><dc:description><rdf:Alt>\n'
        f'<rdf:li xml:lang="x-default">{description}</rdf:li></rdf:Alt></dc:description></rdf:Description>\n'
        "</rdf:RDF></x:xmpmeta>\n"
    )


def takeout(title, description):
    return {"title": title, "description": description, "photoTakenTime": {"timestamp": "1"}}


@pytest.fixture
def captions(read, folder):
    return lambda **options: {id: texts for id, _, texts, _ in read(folder, **options)}


@pytest.mark.parametrize(
    ("format", "tags"),
    [
        *((format, [f"-XMP:Description={WORDS}"]) for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")),
        *((format, [f"-EXIF:ImageDescription={WORDS}"]) for format in ("JPEG", "PNG", "WEBP", "TIFF", "HEIF")),
        *((format, ["-CodedCharacterSet=UTF8", f"-Caption-Abstract={WORDS}"]) for format in ("JPEG", "TIFF")),
        ("JPEG", [f"-XMP:Description-de={WORDS}"]),
        ("JPEG", [f"-XMP:Description={WORDS}", "-Caption-Abstract=Older", "-ImageDescription=Oldest"]),
        ("JPEG", ["-XMP:Description=SONY DSC", f"-EXIF:ImageDescription={WORDS}"]),
    ],
)
def test_a_description_inside_the_file_is_read_as_exiftool_wrote_it(put, captions, format, tags):
    name = f"a.{format.lower().replace('heif', 'heic')}"
    exiftool("-overwrite_original", *tags, put(name, photo(format)))
    assert captions() == {name: [WORDS]}


def test_old_latin_text_and_text_after_a_pngs_pixels_are_read(put, captions):
    exiftool("-overwrite_original", "-Caption-Abstract=Café – 5 €", put("a.jpg", photo()))
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp(WORDS))
    plain, chunks = photo("PNG"), photo("PNG", pnginfo=text)
    put("b.png", plain[:-12] + chunks[33 : 33 + len(chunks) - len(plain)] + plain[-12:])
    assert captions() == {"a.jpg": ["Café – 5 €"], "b.png": [WORDS]}


@pytest.mark.parametrize("text", ["OLYMPUS DIGITAL CAMERA   ", "   ", "DCIM\\100GOPRO\\GOPR0042.JPG", "default", "dav"])
def test_what_a_camera_or_a_program_writes_is_no_caption(put, captions, skipped, folder, text):
    (exif := Image.Exif())[270] = text
    put("a.jpg", photo(exif=exif)), put("b.jpg"), put("b.txt", "🐈")
    tifffile.imwrite(folder / "c.tif", [[0, 1]], dtype="uint8")
    assert captions() == {"b.jpg": ["🐈"]} and list(skipped()) == ["a.jpg", "c.tif"]


def test_the_nearest_place_wins_and_a_blank_one_hides_nothing(put, captions):
    for name in "abcd":
        put(f"{name}.jpg", photo(xmp=xmp("Inside").encode()))
    put("a.txt", "Text"), put("a.xmp", xmp("Short"))
    put("b.jpg.xmp", xmp("Long")), put("b.xmp", xmp("Short"))
    put("c.jpg.json", takeout("c.jpg", "Google's")), put("c.jpg.xmp", xmp(""))
    put("d.txt", "\ufeff \r\n"), put("d.xmp", ""), put("d.json", {"description": "Another program's"})
    assert captions() == {"a.jpg": ["Text"], "b.jpg": ["Long"], "c.jpg": ["Google's"], "d.jpg": ["Inside"]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("CAFÉ.XMP", xmp(WORDS)),
        (unicodedata.normalize("NFD", "Café.JPG.xmp"), "\ufeff" + xmp(WORDS).replace("\n", "\r\n")),
        ("Café.xmp", xmp(WORDS).encode("utf-16")),
        ("Café.xmp", f'\n<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{xmp(WORDS)}<?xpacket end="w"?>'),
        ("café.jpg.CAPTION", f"\ufeff{WORDS}\r\n"),
    ],
)
def test_a_sidecar_however_named_and_saved(put, captions, name, content):
    put("Café.JPG"), put(name, content)
    assert captions() == {"Café.JPG": [WORDS]}


def test_names_that_differ_only_in_case_keep_their_own_captions(put, captions):
    (
        put("a.jpg"),
        put("A.jpg"),
        put("b.jpg"),
        put("B.jpg"),
        put("a.txt", "Small"),
        put("A.txt", "Big"),
        put("b.txt", "B"),
    )
    assert captions() == {"A.jpg": ["Big"], "a.jpg": ["Small"], "b.jpg": ["B"]}


def test_googles_numbered_edited_and_cut_names(put, captions):
    long = "a-very-long-name-that-the-camera-app-gave-this-photo"
    files = {
        "IMG.jpg": ("IMG.jpg.supplemental-metadata.json", "IMG.jpg", "First"),
        "IMG-edited.jpg": ("IMG.jpg.supplemental-metadata.json", "IMG.jpg", "First"),
        "IMG(1).jpg": ("IMG.jpg.supplemental-metadata(1).json", "IMG.jpg", "Second"),
        "old(2).jpg": ("old.jpg(2).json", "old.jpg", "Third"),
        f"{long[:47]}.jpg": (f"{long[:46]}.json", f"{long}.jpg", "Fourth"),
        f"{long[:47]}(1).jpg": (f"{long[:46]}(1).json", f"{long}.jpg", "Fifth"),
    }
    for image, (name, title, text) in files.items():
        put(image), put(name, takeout(title, text))
    put("IMG(2).jpg"), put(f"{long[:46]}X.jpg")
    assert captions() == {image: [text] for image, (_, _, text) in files.items()}


def test_masks_thumbnails_and_deleted_files_are_no_examples(put, captions, tmp_path):
    for name in ("a", "a-masklabel", "@eaDir/a.png/SYNOPHOTO_THUMB_M", "trip/#recycle/b", "$RECYCLE.BIN/S-1/c"):
        put(f"{name}.png"), put(f"{name}.txt", "A cat")
    assert captions() == {"a.png": ["A cat"]} and not (tmp_path / "out/skipped.jsonl").exists()


def test_a_damaged_sidecar_is_named_and_a_list_beside_the_photos_is_not_passed_over(put, captions, skipped):
    put("a.jpg", photo(xmp=xmp("Inside").encode())), put("titles.json", {"a.jpg": "Listed"})
    with pytest.raises(InputError, match=r"such as titles\.json, or give --format sidecar"):
        captions()
    assert captions(format="sidecar") == {"a.jpg": ["Inside"]}
    put("b.jpg"), put("b.xmp", xmp("Cut short")[:-30])
    put("c.jpg"), put("c.jpg.suppl.json", '{"title": "c.jpg",'), put("d.jpg", photo(xmp=xmp("x" * 5001).encode()))
    assert captions() == {"a.jpg": ["Inside"]}
    causes = {"b.jpg": "b.xmp: it is not valid XML", "c.jpg": "not valid JSON", "d.jpg": "5,001 characters"}
    assert all(cause in skipped()[image] for image, cause in causes.items())
