"""Deep, many-banded and phone images, and the pixel rule from import to caption."""

import io
from contextlib import contextmanager
from dataclasses import replace

import imagecodecs
import numpy as np
import pillow_heif
import pyarrow.parquet as pq
import pydicom
import pytest
import tifffile
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.building.extraction import extract
from memcap_ray.core.errors import InputError
from memcap_ray.data.images import check_image, load_image, verify_image
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.pixels import PixelRule
from memcap_ray.encoders.builtin import BuiltinEncoder
from memcap_ray.encoders.config import load_encoder, with_pixel_rule
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.bank.adding import add
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.memory.records import bank_image
from tests import support
from tests.data.test_images import COLOUR, GREY, RGB, STORED, WHITE, assert_shows


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def dicom(values, kind="MONOCHROME2", **tags):
    scan, file = pydicom.Dataset(), io.BytesIO()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "2.25.1"
    scan.set_pixel_data(values, kind, 8 * values.itemsize, generate_instance_uid=False)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95, chroma=444, **options)
    return file.getvalue()


def deep(values, bits):
    return values.astype(np.uint16) << (bits - 8)


def holed(values, marker):
    """With the black block missing."""
    return np.where(GREY == 0, marker, values).astype(values.dtype)


def no_data(text):
    return {"extratags": [(42113, "s", 0, text, True)]}


INFRARED = np.random.default_rng(0).integers(0, 200, GREY.shape, np.uint8)
CLEAR = np.dstack([COLOUR * ~WHITE[..., None], 255 * ~WHITE]).astype(np.uint8)
HEIGHTS = np.where(GREY == 50, 0, GREY) * np.float32(3) + 700
FILES = {
    **{f"{bits}-bit grey PNG": (imagecodecs.png_encode(deep(GREY, bits)), GREY) for bits in (8, 10, 12, 14)},
    **{f"{bits}-bit colour PNG": (imagecodecs.png_encode(deep(COLOUR, bits)), COLOUR) for bits in (12, 16)},
    "deep PNG with alpha": (imagecodecs.png_encode(deep(CLEAR, 16)), COLOUR),
    "12-bit tiles": (tiff(deep(COLOUR, 12), photometric="rgb", tile=(16, 16), compression="lzw"), COLOUR),
    "planar": (tiff(deep(COLOUR, 14).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), COLOUR),
    "planar 8-bit": (tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), COLOUR),
    "three grey bands": (tiff(deep(COLOUR, 12), photometric="minisblack", planarconfig="contig"), COLOUR),
    "big-endian BigTIFF": (tiff(deep(GREY, 12), byteorder=">", bigtiff=True), GREY),
    "zstd": (tiff(COLOUR, photometric="rgb", compression="zstd"), COLOUR),
    "12-bit white is zero": (tiff(4095 - deep(GREY, 12), photometric="miniswhite"), GREY),
    "floats that overshoot 1": (tiff(COLOUR / 250, photometric="rgb"), COLOUR),
    "12-bit PPM": (b"P6 48 32 65535\n" + deep(COLOUR, 12).astype(">u2").tobytes(), COLOUR),
    "float colour": (tiff(COLOUR / 255, photometric="rgb"), COLOUR),
    "infrared": (tiff(deep(np.dstack([COLOUR, INFRARED]), 12), photometric="rgb", extrasamples=[0]), COLOUR),
    "premultiplied": (
        tiff(deep(CLEAR, 16) | (CLEAR == 255) * np.uint16(255), photometric="rgb", extrasamples=[1]),
        COLOUR,
    ),
    "no data as 65535": (tiff(holed(deep(GREY, 12), 65535), **no_data("65535")), GREY),
    "no data as -32768": (tiff(holed(deep(GREY, 12).astype(np.int16), -32768), **no_data("-32768")), GREY),
    **{
        f"unnamed no data {marker}": (tiff(holed(HEIGHTS, marker)), np.where(GREY == 50, 0, GREY))
        for marker in (-9999, np.inf, -3.4e38)
    },
    "turned": (tiff(deep(STORED[6], 12), photometric="rgb", extratags=[(274, "H", 1, 6, True)]), COLOUR),
    "HEIC": (heic(RGB), COLOUR),
    "DICOM": (dicom(deep(GREY, 12) + 300), GREY),
    "inverted DICOM": (dicom(4095 - deep(GREY, 12), "MONOCHROME1"), GREY),
    "colour DICOM": (dicom(COLOUR, "RGB"), COLOUR),
    "CT window": (
        dicom(
            np.where(WHITE, 4000, GREY.astype(np.int16) + 900),
            RescaleSlope=2,
            RescaleIntercept=-1000,
            WindowCenter=[1056, 0],
            WindowWidth=[512, 9],
        ),
        GREY,
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_loads_as_a_person_sees_it(kind):
    assert_shows(bytes(FILES[kind][0]), FILES[kind][1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_refused_at_import_if_it_cannot_be_loaded(kind):
    def passes(open_image, data):
        try:
            return bool(open_image(data, kind))
        except InputError:
            return False

    whole = bytes(FILES[kind][0])
    cuts = [whole[:size] for size in np.linspace(1, len(whole), 12, dtype=int)]
    assert [passes(verify_image, cut) for cut in cuts] == [passes(load_image, cut) for cut in cuts]


def test_a_phones_turned_photo_is_upright():
    exif, stored = Image.Exif(), Image.fromarray(STORED[6])
    exif[0x0112] = 6
    assert_shows(heic(stored, exif=exif.tobytes()), COLOUR)


def test_the_rule_chooses_bands_and_range_and_leaves_ordinary_pictures():
    rule = PixelRule(bands="4,3,2", range="1000,3550")
    scene = np.dstack([INFRARED, COLOUR[..., ::-1], INFRARED]).astype(np.uint16) * 10 + 1000
    assert (
        np.asarray(load_image(tiff(scene, planarconfig="contig", photometric="minisblack"), rule=rule)) == COLOUR
    ).all()
    assert (np.asarray(load_image(bytes(imagecodecs.png_encode(COLOUR)), rule=rule)) == COLOUR).all()
    channels = tiff(scene.transpose(2, 0, 1), ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    assert (np.asarray(load_image(channels, rule=rule)) == COLOUR).all()
    with pytest.raises(InputError, match="with 3 bands, and the pixel rule asks for band 4"):
        check_image(tiff(COLOUR), "a.tif", rule)


@pytest.mark.parametrize(
    "options", [{"bands": "1,2"}, {"bands": "0"}, {"bands": "red"}, {"range": "9,1"}, {"range": "5"}]
)
def test_a_wrong_rule_is_refused(put, read, options):
    with pytest.raises(InputError, match=next(iter(options))):
        read(put("a.csv", "image,caption\n"), **options)


def test_a_small_file_that_decodes_to_too_much_is_refused_by_its_header(monkeypatch):
    monkeypatch.setattr("memcap_ray.data.images.MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="once decoded"):
        check_image(tiff(np.zeros((64, 64, 3), np.uint16), compression="zlib"), "a.tif")


def as_tiles(scenes, put, read_as):
    """Save the scenes' first images as TIFFs, and return their table."""
    rows = []
    for number, example in enumerate([*scenes.sample("train", 24), *scenes.sample("val", 2)]):
        put(f"{number}.tif", read_as(np.asarray(load_image(example.image))))
        rows.append({"image": f"{number}.tif", "captions": example.captions, "split": example.split})
    return put("tiles.jsonl", rows)


def test_the_rule_goes_from_the_import_to_the_model_its_pins_and_its_thumbnails(
    scenes, model, put, folder, tmp_path, cli
):
    def five_bands(rgb):
        return tiff(
            np.dstack([rgb[..., :2], rgb[..., ::-1]]).astype(np.uint16) * 10,
            planarconfig="contig",
            photometric="minisblack",
        )

    dataset = import_dataset(as_tiles(scenes, put, five_bands), tmp_path / "tiles", bands="5,4,3", range="0,2550")
    with pytest.raises(InputError, match="the model reads images by another"):
        extract(dataset, model.manifest.encoder, model.manifest.encoder_fingerprint)
    encoder = with_pixel_rule(model.manifest.encoder, dataset)
    store = support.store_features(dataset, load_encoder(encoder))
    assert store.fingerprint != model.manifest.encoder_fingerprint
    (ours,), (plain,) = (
        store.of_examples(dataset.find(["0.tif"])),
        model.encode([load_image(scenes.sample("train", 1)[0].image)]),
    )
    assert (ours.vectors_MD == plain.vectors_MD).all()

    trained = support.train_here(dataset, tmp_path / "run", f"encoder.pixels={encoder.pixels.model_dump_json()}")
    bank = support.make_bank(trained, tmp_path / "memory")
    assert cli("memory", "correct", bank, "--table", put("fixes.csv", "image,caption\n1.tif,A fixed tile.\n")).code == 0
    captioner = Captioner.load(trained.source, bank)
    assert captioner.caption([folder / "1.tif"]) == ["A fixed tile."] != captioner.caption([folder / "2.tif"])
    assert Bank(bank).pictures([(dataset.name, "0.tif")], 32)


@pytest.fixture
def misreading(monkeypatch):
    """Inside it, 12-bit images are read as earlier releases read them."""

    @contextmanager
    def misreading():
        with monkeypatch.context() as patch:
            patch.setattr("memcap_ray.data.pixels.DEPTHS", (16,))
            yield

    return misreading


def test_features_that_an_earlier_release_misread_are_made_again_and_no_others(
    scenes, put, tmp_path, misreading, caplog
):
    table = as_tiles(scenes, put, lambda rgb: tiff(deep(rgb, 16), photometric="rgb"))
    put("0.tif", tiff(deep(COLOUR, 12), photometric="rgb")), put("1.tif", tiff(COLOUR))
    dataset = import_dataset(table, tmp_path / "tiles")
    with misreading():
        store = support.store_features(dataset)
    for part in store.location.path.glob("*.parquet"):
        pq.write_table(pq.read_table(part).replace_schema_metadata(), part, row_group_size=32)

    def missing():
        held = FeatureStore(dataset, BuiltinEncoder().fingerprint).addresses
        return [example.id for example in dataset.examples() if example.hash not in held]

    assert missing() == missing() == ["0.tif"] and caplog.text.count("an earlier release misread 1 images") == 1
    (fresh,) = extract(dataset, support.tiny_config(dataset, tmp_path).encoder).of_examples(dataset.find(["0.tif"]))
    assert not missing() and max(fresh.sketch) == 255


def test_a_misread_correction_answers_only_for_its_own_picture(model, own_bank, put, misreading, cli):
    scan, night = put("scan.tif", tiff(deep(COLOUR, 12), photometric="rgb")), Image.fromarray(COLOUR >> 4)
    with misreading():
        features = model.encode([load_image(scan)])
    record = replace(
        bank_image(scan, "corrections", "scan", ["A scan."], features[0]), kind=Kind.TEACHING_CORRECTION, added=None
    )
    bank = Bank(own_bank)
    add(bank, encode_entries(model, bank.manifest, transform_of(bank), [record], features))

    captioner = Captioner.load(model.source, own_bank)
    assert [bool(caption.pinned) for caption in captioner.explain([scan, night])] == [True, False]
    assert "misread 1 images, such as 'scan'" in "".join(
        vars(cli("memory", "verify", own_bank))[stream] for stream in ("out", "err")
    )
    assert cli("memory", "rebuild", own_bank).code == cli("memory", "verify", own_bank).code == 0
    assert [bool(caption.pinned) for caption in captioner.explain([scan, night])] == [True, False]


@pytest.mark.parametrize(
    "data",
    [
        tiff(np.dstack([COLOUR, INFRARED]), photometric="rgb", extrasamples=[2]),
        tiff(np.dstack([COLOUR, INFRARED]), photometric="rgb", extrasamples=[1]),
        tiff(deep(np.dstack([COLOUR, INFRARED]), 12), photometric="rgb", extrasamples=[2]),
        imagecodecs.png_encode(np.dstack([COLOUR, INFRARED])),
    ],
    ids=["alpha", "premultiplied", "12-bit", "PNG"],
)
def test_infrared_that_is_marked_as_alpha_does_not_wash_the_picture_out(data):
    assert_shows(load_image(data), COLOUR)


def test_a_band_that_could_be_either_is_refused_everywhere(cli, model, tmp_path):
    water = np.where(np.arange(GREY.shape[1]) < 12, 0, INFRARED).astype(np.uint8)
    (file := tmp_path / "river.tif").write_bytes(tiff(np.dstack([COLOUR, water]), photometric="rgb", extrasamples=[2]))
    for read in (lambda: load_image(Image.open(file)), lambda: verify_image(file.read_bytes(), "river.tif")):
        with pytest.raises(InputError, match="may be a measurement such as infrared"):
            read()
    refused = cli("caption", file, "--model", model.source)
    assert refused.code == 2 and "--bands 1,2,3" in refused.err
    assert_shows(load_image(file, rule=PixelRule(bands=(1, 2, 3))), COLOUR)


@pytest.mark.parametrize("kind", ["soft edges", "faded", "shadow"])
@pytest.mark.parametrize("format", ["TIFF", "PNG"])
def test_true_transparency_is_still_laid_on_white(kind, format):
    ramp = np.broadcast_to(np.linspace(0, 255, GREY.shape[1]), GREY.shape)
    colour, alpha = {
        "soft edges": (COLOUR, (4 * ramp).clip(0, 255)),
        "faded": (COLOUR, np.full_like(ramp, 128)),
        "shadow": (0 * COLOUR, ramp),
    }[kind]
    alpha, file = alpha.astype(np.uint8), io.BytesIO()
    Image.fromarray(np.dstack([colour, alpha])).save(file, format)
    share = alpha[..., None] / 255
    assert np.abs(np.asarray(load_image(file.getvalue())) - (share * colour + (1 - share) * 255)).max() <= 1
