"""`openai:NAME`, against a stand-in that rate-limits, hangs, refuses and chats."""

import csv
import io
import json
import shutil
import threading
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.models.stand_in import Response, StandIn, completion, failure
from memcap_ray import Captioner, InputError
from memcap_ray.core.errors import EndpointDown

MODEL = "openai:vendor/seer:7b"
KEY = "sk-do-not-show-0123456789"


@pytest.fixture
def photos(tmp_path):
    """Eight files, which the stand-in tells apart by their widths, 40 to 47."""
    (tmp_path / "photos").mkdir()
    for width in range(40, 48):
        Image.new("RGB", (width, 30), "red").save(tmp_path / "photos" / f"{width}.png")
    return sorted((tmp_path / "photos").iterdir())


def width_of(request):
    return Image.open(io.BytesIO(request.images[-1])).width


def test_each_failure_is_its_own_images_and_a_rerun_pays_only_for_those(endpoint, cli, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMCAP_OPENAI_TIMEOUT", "8")  # a busy machine must answer the others within it
    limited = [failure(429, "Slow down", {"Retry-After": "0.01"}), failure(503, "Loading"), None]

    def reply(request):
        match width_of(request):
            case 40 if limited:
                return limited.pop()
            case 41:
                endpoint.stopped.wait()
            case 42:
                return completion(None, refusal="Not this one")
            case 43:
                return "I'm sorry, but I can't help with that."
            case 44:
                return " "
            case 45:
                return failure(400, "The image is too small")
        return f'<think>Hm.</think>Sure! Here is a caption:\n\n"Number {width_of(request)}."\n\nLet me know!'

    endpoint.reply, out = reply, tmp_path / "captions.csv"
    command = "caption", photos[0].parent, "--model", MODEL, "--out", out
    done = cli(*command)
    rows = list(csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines()))
    assert done.code == 2 and [row["caption"] for row in rows] == ["Number 40.", *[""] * 5, "Number 46.", "Number 47."]
    causes = "no answer in 8 s", "refused: 'Not this one'", "refused: \"I'm sorry", "no caption", "400: The image is"
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:6], strict=True))
    assert sorted(map(width_of, endpoint.requests)) == [40, 40, 40, 40, 41, 42, 43, 44, 45, 46, 47]
    assert done.err.count(f"sent to vendor/seer:7b at {endpoint.address}") == 1
    assert "at most 8 requests" in done.err and "600 prompt and 60 completion tokens in 6 requests" in done.err

    endpoint.requests.clear()
    endpoint.reply = lambda request: "Mended."
    out.unlink()
    shutil.rmtree(f"{out}.progress")
    assert "3 answers came from the cache" in cli(*command).err
    assert sorted(map(width_of, endpoint.requests)) == [41, 42, 43, 44, 45]


def test_requests_overlap_up_to_the_limit_and_no_further(endpoint, cli, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("MEMCAP_OPENAI_REQUESTS", "4")
    together, places = threading.Barrier(4), threading.Semaphore(4)

    def reply(request):
        if not places.acquire(blocking=False):
            return "Too many."
        together.wait(60)
        places.release()
        return f"Number {width_of(request)}."

    endpoint.reply = reply
    assert Captioner.load(MODEL).caption(photos) == [f"Number {width}." for width in range(40, 48)]
    (table := tmp_path / "rows.csv").write_text("\n".join(["image,sku", *(f"{file},S{file.stem}" for file in photos)]))
    done = cli("caption", "--table", table, "--prefix-column", "sku", "--model", MODEL)  # each has rules of its own
    captions = [line.partition("\t")[2] for line in done.out.splitlines()]
    assert captions == [f"S{width} Number {width}." for width in range(40, 48)]


@pytest.mark.parametrize(
    ("response", "code", "message"),
    [
        (failure(401, f"Incorrect key {KEY}, or sk-do***********6789"), 2, "Check OPENAI_API_KEY"),
        (failure(404, "No such model"), 2, "Check the model's name, vendor/seer:7b"),
        (failure(429, "Pay up", code="insufficient_quota"), 2, "429: Pay up"),
        (Response(b"<html>"), 2, "does not answer in JSON"),
        (failure(429, "Slow down"), 1, "after 7 tries"),
        (None, 1, "cannot reach"),
    ],
)
def test_a_failure_of_the_whole_endpoint_stops_the_job_with_one_message(
    response, code, message, endpoint, cli, photos, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("MEMCAP_OPENAI_REQUESTS", "1")
    endpoint.reply = lambda request: response
    done = cli("caption", *photos, "--model", MODEL)
    assert (done.code, done.out, done.err.count("memcap: ")) == (code, "", 1) and message in done.err
    assert "6789" not in done.err and endpoint.requests[0].authorization == f"Bearer {KEY}"
    assert len(set(map(width_of, endpoint.requests))) == 1


def test_images_are_not_sent_on_to_another_address(endpoint, photos):
    with StandIn().running() as other:
        endpoint.reply = lambda request: Response({}, 307, {"Location": f"{other.address}/chat/completions"})
        with pytest.raises(InputError, match="answered 307"):
            Captioner.load(MODEL).caption(photos[0])
        assert not other.requests


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("OPENAI_BASE_URL", "", "OPENAI_BASE_URL, which is not set"),
        ("OPENAI_BASE_URL", "just words", "not an http"),
        ("OPENAI_API_KEY", "two\nlines", "no key has"),
        ("MEMCAP_OPENAI_REQUESTS", "0", "above 0"),
        ("MEMCAP_OPENAI_TIMEOUT", "soon", "not 'soon'"),
    ],
)
def test_bad_settings_are_refused_before_a_client_exists(variable, value, message, endpoint, cli, photos, monkeypatch):
    monkeypatch.setattr("openai.OpenAI", None)
    monkeypatch.setenv(variable, value)
    done = cli("caption", photos[0], "--model", MODEL)
    assert done.code == 2 and message in done.err


def test_a_model_that_reasons_and_rejects_fields_is_adapted_to_once(endpoint, photos):
    def reply(request):
        for name in ("logprobs", "temperature"):
            if name in request.body:
                return failure(400, "Unsupported value", param=name)
        if "max_tokens" in request.body:
            return failure(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead")
        if request.body["max_completion_tokens"] < 1000:
            return completion("", "length", reasoning_content="Let me look")
        return "A red ring."

    endpoint.reply, captioner = reply, Captioner.load(MODEL)
    assert captioner.explain(photos[0]).confidence == 0  # nothing says how sure it is
    assert (len(endpoint.requests), captioner.caption(photos[1]), len(endpoint.requests)) == (5, "A red ring.", 6)


def test_the_models_probabilities_become_the_words_evidence(endpoint, photos):
    tokens = {"Caption": -3.0, ":": -3.0, " A": -0.1, " cr": -0.5, "imson": -0.25, " ring": 0.0}
    logprobs = {"content": [{"token": token, "logprob": value} for token, value in tokens.items()]}
    endpoint.reply = lambda request: completion("".join(tokens), "length", logprobs)
    caption = Captioner.load(MODEL).explain(photos[0])
    assert [(word.word, round(word.tokens[0].p, 2)) for word in caption.words] == [
        ("A", 0.9),
        ("crimson", 0.47),
        ("ring", 1.0),
    ]
    assert (caption.confidence, caption.truncated) == (0.753, True)


def test_only_pixels_are_sent_and_only_repeatable_answers_are_kept(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    exif = Image.Exif()
    exif[0x013B] = "Ada Private"
    Image.new("RGB", (3000, 1500)).save(photo := tmp_path / "photo.jpg", exif=exif, comment="Ada Private")
    captioner = Captioner.load(MODEL)
    for _ in range(2):
        captioner.caption(photo)
        captioner.caption(photo, sample=True)
    Captioner.load(f"{MODEL}?tiles=true&prompt=Read it & say?").caption(photo)
    assert list(map(width_of, endpoint.requests)) == [1024, 1024, 1024, 2048]
    assert endpoint.requests[-1].text == "Read it & say?" and b"Ada" not in endpoint.requests[0].images[0]
    stored = [json.loads(file.read_text()) for file in Path(tmp_path, "answers").glob("*/*")]
    assert len(stored) == 2 and KEY not in str(stored) and endpoint.address not in str(stored)


def test_an_endpoint_that_has_gone_is_no_images_fault(photos, endpoint, monkeypatch):
    with StandIn().running() as gone:
        monkeypatch.setenv("OPENAI_BASE_URL", gone.address.replace("//", "//me:hidden@"))
    with pytest.raises(EndpointDown, match=f"cannot reach {gone.address} in 7 tries"):
        Captioner.load(MODEL).caption(photos[0])
