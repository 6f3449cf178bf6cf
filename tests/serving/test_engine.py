"""A request that fails does not fail the others in its batch."""

from memcap_ray import Captioner
from memcap_ray.core.errors import InputError
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import CaptionJob, Engine
from memcap_ray.serving.schemas import CaptionOptions


def jobs(photos, bank="default", **options):
    return [CaptionJob(photo.read_bytes(), photo.name, CaptionOptions(**options), bank) for photo in photos]


def test_options_that_cannot_be_met_fail_their_own_request_and_no_other(model, bank, photos, monkeypatch):
    engine = Engine(ServeConfig(model=model.source, memory=str(bank)))
    sizes, encode = [], engine.model.encode
    monkeypatch.setattr(engine.model, "encode", lambda images: sizes.append(len(images)) or encode(images))
    bad = jobs(photos[:2], prefix="a b c d e f", max_tokens=3)
    first, *refusals, last = engine.caption([*jobs(photos[:1]), *bad, *jobs(photos[1:2])])
    assert [isinstance(error, InputError) and "max_tokens" in str(error) for error in refusals] == [True, True]
    assert sizes == [4]
    assert [first["caption"], last["caption"]] == Captioner.load(model.source, bank).caption(photos[:2])


def test_without_a_bank_one_bad_image_fails_no_other(model, photos, monkeypatch):
    engine = Engine(ServeConfig(model=str(model.location)))
    encode = engine.model.encode

    def fussy(images):
        if any(image.size == (1, 1) for image in images):
            raise RuntimeError("too small")
        return encode(images)

    monkeypatch.setattr(engine.model, "encode", fussy)
    bad = [CaptionJob(data, None, CaptionOptions()) for data in (b"text", b"P6 1 1 255 rgb")]
    first, text, tiny, last = engine.caption([*jobs(photos[:1], None), *bad, *jobs(photos[1:2], None)])
    assert isinstance(text, InputError) and isinstance(tiny, RuntimeError)
    assert [first["caption"], last["caption"]] == Captioner.load(model.location).caption(photos[:2])
    assert first["bank_version"] is None and engine.ready(1).bank_version is None
