import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from memcap_ray.core.errors import InputError
from memcap_ray.data import images
from memcap_ray.data.images import check_image, load_image, verify_image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def blocks(*colours):
    """Upright and lopsided, so that any turn or flip shows; in blocks, so that lossy formats keep it."""
    return np.array(colours, np.uint8).reshape(2, 3, -1).repeat(16, 0).repeat(16, 1)


COLOUR = blocks((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0), (255, 255, 0))
GREY = blocks(0, 50, 100, 255, 150, 200)[..., 0]
WHITE = (COLOUR == 255).all(2)
RGB, DEEP = Image.fromarray(COLOUR), GREY.astype(np.uint16) * 257
# Black under the clear parts, as editors leave it.
RGBA = Image.fromarray(np.dstack([COLOUR, np.full_like(GREY, 255)]) * ~WHITE[..., None])
LA = Image.fromarray(np.dstack([GREY, np.full_like(GREY, 255)]) * ~WHITE[..., None])
PALETTE = Image.fromarray(blocks(0, 1, 2, 3, 4, 5)[..., 0])
PALETTE.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255, 9, 9, 9, 0, 0, 0, 255, 255, 0])
FILES = {
    **{f"RGB {format}": (saved(RGB, format), COLOUR) for format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")},
    **{f"RGBA {format}": (saved(RGBA, format), COLOUR) for format in ("PNG", "WEBP", "TIFF")},
    **{f"palette {format}": (saved(PALETTE, format, transparency=3), COLOUR) for format in ("PNG", "GIF")},
    **{f"CMYK {format}": (saved(RGB.convert("CMYK"), format), COLOUR) for format in ("JPEG", "TIFF")},
    **{
        f"animated {format}": (saved(RGB, format, save_all=True, append_images=[ImageOps.flip(RGB)]), COLOUR)
        for format in ("GIF", "WEBP", "TIFF", "MPO")
    },
    **{f"16-bit {format}": (saved(Image.fromarray(DEEP), format), GREY) for format in ("PNG", "TIFF", "PPM")},
    "progressive JPEG": (saved(RGB, "JPEG", progressive=True), COLOUR),
    "damaged EXIF": (saved(RGB, "WEBP", exif=b"Exif\0\0not TIFF at all"), COLOUR),
    "grey JPEG": (saved(Image.fromarray(GREY), "JPEG"), GREY),
    "grey with alpha": (saved(LA), GREY),
    "one bit": (saved(Image.fromarray(WHITE), "TIFF"), WHITE * 255),
    "16-bit big-endian": (saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY),
    "16-bit with a clear value": (saved(Image.fromarray(np.where(WHITE, 7, DEEP)), transparency=7), GREY),
    "32-bit signed": (saved(Image.fromarray(GREY.astype(np.int32) * 10 - 1000), "TIFF"), GREY),
    "float": (saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY),
}


def assert_shows(data, expected):
    image = load_image(data)
    assert (image.mode, image.size) == ("RGB", (48, 32))
    assert np.abs(np.asarray(image, int) - np.atleast_3d(expected))[8::16, 8::16].max() <= 12


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_loads_as_a_person_sees_it(kind):
    assert_shows(*FILES[kind])


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    2: np.fliplr(COLOUR),
    3: np.rot90(COLOUR, 2),
    4: np.flipud(COLOUR),
    5: COLOUR.swapaxes(0, 1),
    6: np.rot90(COLOUR),
    7: np.rot90(COLOUR, 2).swapaxes(0, 1),
    8: np.rot90(COLOUR, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_undone(format):
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert_shows(saved(Image.fromarray(pixels), format, exif=exif), COLOUR)


@pytest.mark.parametrize("kind", FILES)
def test_a_huge_image_of_any_kind_is_halved_and_no_other(kind, monkeypatch):
    data, whole = FILES[kind][0], load_image(FILES[kind][0])
    monkeypatch.setattr(images, "HALVED_ABOVE", 48 * 32)
    assert load_image(data).tobytes() == whole.tobytes()
    monkeypatch.setattr(images, "HALVED_ABOVE", 48 * 32 - 1)
    assert load_image(data, full_size=True).tobytes() == whole.tobytes()
    for halved in load_image(data), load_image(Image.open(io.BytesIO(data))):
        assert (halved.mode, halved.size) == ("RGB", (24, 16))
        assert np.abs(np.asarray(halved, int)[4::8, 4::8] - np.asarray(whole)[8::16, 8::16]).max() <= 12


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_halved_image_is_upright(format, monkeypatch):
    monkeypatch.setattr(images, "HALVED_ABOVE", 1000)
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        halved = load_image(saved(Image.fromarray(pixels), format, exif=exif))
        assert np.abs(np.asarray(halved, int)[4::8, 4::8] - COLOUR[8::16, 8::16]).max() <= 12


def test_a_24_megapixel_photo_keeps_its_size():
    assert load_image(saved(Image.new("L", (6000, 4000)), "JPEG")).size == (6000, 4000)


def test_inks_are_read_through_their_profile():
    """The least ICC profile there is: a press whose coloured inks all print the mid-grey L* = 50."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(65_536 * np.eye(3, dtype=int).ravel()))
    corners = bytes(value for light in [255, 0, *[128, 0] * 7] for value in (light, 128, 128))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    assert_shows(saved(RGB.convert("CMYK"), "JPEG", icc_profile=profile), np.where(WHITE, 255, 119))
    assert_shows(saved(RGB.convert("CMYK"), "JPEG", icc_profile=b"damaged"), COLOUR)


@pytest.mark.parametrize("open_image", [load_image, check_image, verify_image])
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"<html>", "not an image"),
        (b"P5 10000 10000 255 ", "more than 80,000,000 pixels"),
        (b"P5 90000 90000 255 ", "more than 80,000,000 pixels"),
    ],
)
def test_a_bad_header_is_named(open_image, data, reason):
    with pytest.raises(InputError, match=f"cannot read cat.jpg: .*{reason}"):
        open_image(data, "cat.jpg")


@pytest.mark.parametrize("open_image", [load_image, verify_image])
def test_a_truncated_file_is_refused(open_image):
    with pytest.raises(InputError, match="truncated"):
        open_image(saved(Image.radial_gradient("L"), "JPEG")[:-500], "cat.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
def test_import_refuses_just_the_cut_files_that_extraction_would(kind):
    def passes(open_image, data):
        try:
            return bool(open_image(data, kind))
        except InputError:
            return False

    whole = FILES[kind][0]
    cuts = [whole[:size] for size in np.linspace(1, len(whole), 16, dtype=int)]
    assert [passes(verify_image, cut) for cut in cuts] == [passes(load_image, cut) for cut in cuts]
