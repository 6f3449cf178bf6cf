"""A bank keeps an upload's pixels, and nothing of where it was taken or by whom."""

import io

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from memcap_ray import Captioner
from memcap_ray.data.images import load_image
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from tests.support import copy_of

AUTHOR, PLACE = "Wilhelmina Example", "Lighthouse Road"


def photo(file, format, orientation=1):
    """Return the picture as a camera and a photo library would leave it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = AUTHOR, orientation
    position = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 12.5), ExifTags.GPS.GPSMapDatum: PLACE}
    exif[ExifTags.IFD.GPSInfo] = position
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", AUTHOR)
    xmp = f"<x:xmpmeta xmlns:x='adobe:ns:meta/'>{AUTHOR}</x:xmpmeta>".encode()
    picture, saved = Image.open(file).convert("RGB").resize((160, 120)), io.BytesIO()
    picture.save(saved, format, exif=exif.tobytes(), xmp=xmp, comment=AUTHOR, pnginfo=text)
    trailer = AUTHOR.encode() if format in ("JPEG", "PNG") else b""  # where a phone puts its video
    return saved.getvalue() + trailer


def leaks(bank):
    files = [file for file in bank.rglob("*") if file.is_file()]
    return [file.name for file in files if AUTHOR.encode() in file.read_bytes() or PLACE.encode() in file.read_bytes()]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_correction_or_an_upload_keeps_only_its_pixels(model, own_bank, files, tmp_path, format, orientation):
    captioner, uploaded = Captioner.load(model.source, own_bank), photo(files[0], format, orientation)
    (corrected := tmp_path / f"corrected.{format.lower()}").write_bytes(photo(files[1], format, orientation))
    assert PLACE.encode() in uploaded
    captioner.add([uploaded], ["Uploaded."], ids=["upload"])
    captioner.correct(corrected, "Corrected.", id="fix")

    assert leaks(own_bank) == []
    for identity, original in ((("examples", "upload"), uploaded), (("corrections", "fix"), corrected)):
        kept = Bank(own_bank).image(*identity).pixels
        assert set(Image.open(io.BytesIO(kept)).getexif()) <= {ExifTags.Base.Orientation}
        assert load_image(kept, full_size=True).tobytes() == load_image(original, full_size=True).tobytes()
    assert captioner.caption([uploaded, corrected]) == ["Uploaded.", "Corrected."]


def test_compaction_strips_the_files_that_an_earlier_release_kept_whole(model, own_bank, files, monkeypatch):
    captioner, original = Captioner.load(model.source, own_bank), photo(files[0], "JPEG")
    with monkeypatch.context() as earlier:
        earlier.setattr("memcap_ray.memory.records.without_metadata", lambda data, rule: data)
        captioner.correct(original, "Corrected.")
    assert leaks(own_bank)
    edits.compact(own_bank)
    assert leaks(own_bank) == [] and edits.verify(own_bank).problems == []
    assert captioner.caption([original, copy_of(io.BytesIO(original), 0.7, 80)]) == ["Corrected."] * 2
