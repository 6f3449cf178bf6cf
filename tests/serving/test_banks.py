"""Several banks on one server."""

import shutil

import pytest

from memcap_ray import Captioner
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import CaptionJob, Engine
from memcap_ray.serving.errors import Unavailable
from memcap_ray.serving.schemas import CaptionOptions
from memcap_ray.serving.tokens import BankTokens


@pytest.fixture
def banks(model, bank, make_bank, tmp_path):
    other = make_bank(model, tmp_path / "b", limit=6)
    return {"a": str(shutil.copytree(bank.path, tmp_path / "a")), "b": str(other)}


@pytest.fixture
def client(client_of, model, banks):
    """One token opens both banks, as their operator's might."""
    client = client_of(dict.fromkeys(banks, BankTokens("both")), model=model.source, banks=banks)
    client.headers["Authorization"] = "Bearer both"
    return client


def teach(client, photo, bank):
    fields = {"caption": "Secret words", "id": "secret", "pin": "true", "teach": "true"}
    return client.post("/v1/memory/examples", data=fields, files={"image": photo.read_bytes()}, params={"bank": bank})


def test_nothing_of_one_bank_is_seen_through_another(client, photos):
    def views(bank):
        query = {"bank": bank}
        said = [
            client.post("/v1/caption", params=query | {"evidence": True}, content=photo.read_bytes())
            for photo in photos
        ]
        paths = "", "/examples", "/versions", "/examples/secret/thumbnail"
        return [
            response.content for response in [*said, *(client.get(f"/v1/memory{path}", params=query) for path in paths)]
        ]

    before = views("b")
    assert teach(client, photos[0], "a").status_code == 200
    assert views("b") == before and b"Secret words" in views("a")[0] and views("a")[-1].startswith(b"\xff\xd8")


def test_a_token_edits_its_own_bank_alone(client_of, model, banks, photos):
    default_only = client_of("token", model=model.source, memory=banks["a"], banks={"my-shop": banks["b"]})
    assert "MEMCAP_API_TOKEN_MY_SHOP" in teach(default_only, photos[0], "my-shop").json()["error"]
    assert [default_only.get(f"/v1/memory{query}").json()["editable"] for query in ("", "?bank=my-shop")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("query", ["", "?bank=", "?bank=A", "?bank=default", "?bank=../a"])
def test_an_unknown_or_missing_name_gets_no_other_bank(client, photos, query):
    answers = [client.get(f"/v1/memory{path}{query}") for path in ("", "/examples", "/versions")]
    answers.append(client.post(f"/v1/caption{query}", content=photos[0].read_bytes()))
    assert {(answer.status_code, "/v1/models" in answer.json()["error"]) for answer in answers} == {(404, True)}
    assert client.post("/v1/caption?memory=false", content=photos[0].read_bytes()).json()["bank_version"] is None


def test_a_mixed_batch_is_encoded_once_and_a_broken_bank_fails_alone(model, banks, photos, monkeypatch):
    engine = Engine(ServeConfig(model=model.source, banks=banks))
    names, sizes, encode = ["a", "b"] * 3, [], engine.model.encode
    monkeypatch.setattr(engine.model, "encode", lambda images: sizes.append(len(images)) or encode(images))
    jobs = [
        CaptionJob(photo.read_bytes(), None, CaptionOptions(evidence=True), name)
        for photo, name in zip(photos, names, strict=False)
    ]
    alone = [Captioner.load(model.source, banks[name]).explain(job.data) for job, name in zip(jobs, names, strict=True)]

    def cited(words):
        return [
            neighbour["image_id"] for word in words for token in word["tokens"] for neighbour in token["neighbours"][:1]
        ]

    assert [(answer["caption"], cited(answer["words"])) for answer in engine.caption(jobs)] == [
        (caption.caption, cited(caption.to_dict(True)["words"])) for caption in alone
    ]
    assert sizes == [6]

    shutil.rmtree(banks["b"])
    assert [isinstance(outcome, Unavailable) for outcome in engine.caption(jobs)] == [False, True] * 3
    assert (engine.ready(30).status, engine.ready(30, "a").status) == ("degraded", "ok")
    with pytest.raises(Unavailable):
        engine.ready(30, "b")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"banks": {"a": "x", "b": "./x"}}, "share the folder"),
        ({"banks": {"a-b": "x", "A_b": "y"}}, "share the token variable MEMCAP_API_TOKEN_A_B"),
        ({"memory": "x", "banks": {"default": "y"}}, "no other can have that name"),
        ({"banks": {"a b": "x"}}, "ASCII letters"),
    ],
)
def test_banks_that_could_be_confused_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        validate(ServeConfig, {"model": "model", **settings})


def test_a_setting_for_banks_is_named_when_there_is_none():
    assert "redact has no effect without a bank" in ServeConfig(model="model", redact=True).without_effect()
