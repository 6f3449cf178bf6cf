"""An image that the bank knows nothing like, with no fallback, a working one and a broken one."""

import pytest

from memcap_ray import Captioner
from memcap_ray.core.errors import NoCaption
from memcap_ray.models.config import PretrainedConfig
from memcap_ray.models.store import Model
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import CaptionJob, Engine
from memcap_ray.serving.schemas import CaptionOptions
from tests.serving.walk import chat_about


@pytest.mark.parametrize("redact", [False, True])
def test_with_no_fallback_it_gets_a_flag_and_no_caption(client_of, ngram_model_with, narrow_bank, photos, redact):
    http = client_of(model=ngram_model_with(fallback=False).source, memory=narrow_bank, redact=redact)
    answer = http.post("/v1/caption?evidence=true", content=photos[1].read_bytes()).json()
    assert (answer["caption"], answer["unfamiliar"], answer["confidence"]) == ("", True, 0)
    assert http.post("/v1/caption?memory=false", content=photos[1].read_bytes()).status_code == 422

    request = {"messages": chat_about(photos[1])}
    chat = http.post("/v1/chat/completions", json=request).json()
    assert (chat["choices"][0]["message"]["content"], chat["choices"][0]["finish_reason"]) == ("", "stop")
    assert chat["memcap"]["unfamiliar"] and "no caption" in chat["memcap"]["warnings"][0]
    assert '"unfamiliar": true' in http.post("/v1/chat/completions", json=request | {"stream": True}).text


def test_the_fallback_is_loaded_before_any_request(
    client_of, ngram_model, pretrained_model, narrow_bank, photos, monkeypatch
):
    expected = Captioner.load(pretrained_model.source).caption(photos[1])
    http = client_of(model=ngram_model.source, memory=narrow_bank)
    monkeypatch.setattr(Model, "pretrained", lambda *_: pytest.fail("a request loaded the fallback"))
    answer = http.post("/v1/caption", content=photos[1].read_bytes()).json()
    assert (answer["caption"], answer["unfamiliar"]) == (expected, True)


def test_a_broken_fallback_fails_only_the_image_that_needs_it(
    client_of, ngram_model_with, narrow_bank, photos, tmp_path
):
    (empty := tmp_path / "empty").mkdir()
    settings = {"model": ngram_model_with(pretrained=PretrainedConfig(name=str(empty))).source, "memory": narrow_bank}
    jobs = [CaptionJob(photo.read_bytes(), None, CaptionOptions(), "default") for photo in photos[:2]]
    known, unknown = Engine(ServeConfig(**settings)).caption(jobs)
    assert known["caption"] == "A known ring" and isinstance(unknown, NoCaption)

    http, image = client_of("token", **settings), photos[1].read_bytes()
    failed = http.post("/v1/caption", content=image)
    assert failed.status_code == 422 and "fallback model" in failed.json()["error"]
    assert http.post("/v1/memory/examples", files={"image": image}, data={"caption": "Mine", "pin": True}).is_success
    assert http.post("/v1/caption", content=image).json()["caption"] == "Mine"
