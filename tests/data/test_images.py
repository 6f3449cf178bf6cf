import io

import numpy as np
import pytest
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.data.images import check_image, load_image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "format", "seen"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("L", (4, 4), 90), "PNG", (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (4, 4), "blue").convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_every_mode_loads_as_a_person_sees_it(image, format, seen):
    assert load_image(saved(image, format)).getpixel((0, 0)) == seen


def test_exif_rotation_is_applied():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(load_image(saved(Image.fromarray(pixels), exif=exif)), np.rot90(pixels, -1))


@pytest.mark.parametrize("open_image", [load_image, check_image])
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


def test_a_truncated_file_is_refused_on_loading():
    with pytest.raises(InputError, match="truncated"):
        load_image(saved(Image.radial_gradient("L"), "JPEG")[:-500])
