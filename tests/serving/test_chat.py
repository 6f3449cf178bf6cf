"""The OpenAI-compatible routes, through the `openai` client."""

import base64
import json
import shutil
from pathlib import Path

import openai
import pytest

from memcap_ray import Captioner
from memcap_ray.serving import embedded
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.tokens import BankTokens
from tests.serving.walk import bearer

CASE = Path(__file__).parent / "chat-no-model"


@pytest.fixture(scope="module")
def banks(model, bank, photos, tmp_path_factory):
    folders = {name: str(shutil.copytree(bank.path, tmp_path_factory.mktemp(name) / "memory")) for name in "ab"}
    Captioner.load(model.source, folders["b"]).correct(photos[0], 'Only  "b" says\nthis: 红色')
    return folders


@pytest.fixture(scope="module")
def http(client_of, model, banks):
    return client_of(model=model.source, banks=banks)


@pytest.fixture(scope="module")
def client(model, banks):
    with (
        embedded.serving(ServeConfig(model=model.source, banks=banks), "127.0.0.1", 0) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def asking(photo, *others):
    url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    return [{"role": "user", "content": [*others, image(url)]}]


def test_each_bank_answers_as_python_does_streamed_and_not(client, model, banks, photos):
    assert [served.id for served in client.models.list()] == ["a", "b"]
    expected = {name: Captioner.load(model.source, folder).explain(photos[0]) for name, folder in banks.items()}
    assert expected["a"].caption != expected["b"].caption
    for name, said in expected.items():
        request = {"model": name, "messages": asking(photos[0]), "max_tokens": 4096}
        whole = client.chat.completions.create(**request)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (said.caption, "stop")
        assert whole.memcap["confidence"] == said.confidence and "warnings" not in whole.memcap
        *words, end, last = client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].delta.content for chunk in words) == said.caption and len(words) > 3
        assert (end.choices[0].finish_reason, end.memcap, last.usage) == ("stop", whole.memcap, whole.usage)


@pytest.mark.parametrize("kind", ["ngram", "endpoint"])
def test_a_model_with_no_decoder_answers_too(kind, client_of, shop, endpoint, photos):
    endpoint.reply = lambda request: "Acme Red Sticker"
    source = "openai:seer" if kind == "endpoint" else str(shop.bank.parent / "model")
    request = {"messages": asking(photos[0]), "memcap": {"unsure": "keep"}}
    answer = client_of(model=source, memory=str(shop.bank)).post("/v1/chat/completions", json=request).json()
    caption = Captioner.load(source, shop.bank).caption(photos[0], unsure="keep")
    assert answer["choices"][0]["message"]["content"] == caption != ""
    assert answer["usage"]["completion_tokens"] == len(caption.split())


def test_what_is_not_used_is_said_and_what_is_used_works(client, photos):
    def ask(messages, **options):
        return client.chat.completions.create(model="a", messages=messages, **options)

    plain = ask(asking(photos[1])).choices[0].message.content
    history = [{"role": "system", "content": "Be rude."}, *asking(photos[2]), {"role": "assistant", "content": "Hm."}]
    answer = ask([*history, *asking(photos[1], {"type": "text", "text": "How many?"})], temperature=2, top_p=0.5)
    assert answer.choices[0].message.content == plain
    assert [warning.split()[:2] for warning in answer.memcap["warnings"]] == [
        ["the", "text"],
        ["temperature", "has"],
        ["top_p", "has"],
    ]
    begun = ask(
        [*asking(photos[1]), {"role": "assistant", "content": "Acme"}], extra_body={"memcap": {"require": ["new"]}}
    )
    assert (text := begun.choices[0].message.content).startswith("Acme") and "new" in text
    cut = ask(asking(photos[1]), max_completion_tokens=2)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
    drawn = [
        ask(asking(photos[1]), temperature=2, seed=seed, extra_body={"memcap": {"sample": True}}) for seed in (1, 1, 2)
    ]
    assert drawn[0].memcap == drawn[1].memcap != drawn[2].memcap


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ([image("http://127.0.0.1:1/a.png")], {}, "fetches no URL"),
        ([image("file:///a.png")], {"stream": True}, "fetches no URL"),
        ([image("data:image/png;base64,@@")], {}, "not valid base64"),
        ([image("data:image/png;base64,AAAA")], {"stream": True}, "not an image"),
        ([image("data:,")] * 2, {}, "has 2 images"),
        ("Hello", {}, "has 0 images"),
        ("Hello", {"n": 2}, "n can only be 1"),
        ("Hello", {"response_format": {"type": "json_object"}}, "plain text"),
        ("Hello", {"extra_body": {"memcap": {"bean": 2}}}, "memcap.bean"),
    ],
)
def test_a_bad_request_is_the_clients_own_error(client, content, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(model="a", messages=[{"role": "user", "content": content}], **options)


@pytest.mark.parametrize("name", ["no-model.json", "no-limit.json"])
def test_a_tagging_programs_request_gets_the_default_banks_caption(client_of, http, model, bank, name):
    body, single = (CASE / name).read_bytes(), client_of(model=model.source, memory=str(bank))
    url = json.loads(body)["messages"][0]["content"][0]["image_url"]["url"]
    expected = Captioner.load(model.source, bank).caption(base64.b64decode(url.partition(",")[2]))
    answer = single.post("/v1/chat/completions", content=body).json()
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("default", expected) and expected
    assert http.post("/v1/chat/completions", content=body).status_code == 404  # it has no default
    assert single.post("/v1/chat/completions", json=json.loads(body) | {"model": "shoes"}).status_code == 404


@pytest.mark.parametrize(
    "fields",
    [
        {"model": None, "memcap": None, "stream": None, "max_tokens": None, "stop": None},
        {"model": "", "max_tokens": 0},
        {"model": "gpt-4o", "max_completion_tokens": -1},
        {"model": "local-model", "temperature": 0, "seed": -1},
        {"model": "llava:13b", "temperature": 0, "seed": 5, "memcap": {"sample": True}},
    ],
)
def test_what_clients_send_for_no_preference_gets_the_plain_caption_of_the_tokens_bank(
    client_of, model, banks, photos, fields
):
    http = client_of({name: BankTokens(caption=name) for name in banks}, model=model.source, banks=banks)
    messages = [{"role": "system", "content": None}, *asking(photos[1], {"type": "text", "text": None})]
    answer = http.post("/v1/chat/completions", json={"messages": messages, **fields}, headers=bearer("b")).json()
    assert (answer["model"], answer["choices"][0]["finish_reason"]) == ("b", "stop")
    assert answer["memcap"]["caption"] == Captioner.load(model.source, banks["b"]).caption(photos[1])
    assert "warnings" not in answer["memcap"]


def test_a_client_can_ask_for_one_model(client):
    assert client.models.retrieve("b").id == "b"
    for name in "c", "openai/gpt-4o":  # of two banks, a fixed name means neither
        with pytest.raises(openai.NotFoundError) as refusal:
            client.models.retrieve(name)
        assert refusal.value.code == "model_not_found"


def test_answers_and_errors_are_as_described(http, client_of, model, photos):
    def ask(http, **fields):
        return http.post("/v1/chat/completions", json={"messages": asking(photos[0]), **fields})

    assert ask(http, model="a", memcap={"evidence": True}).json()["memcap"]["words"]
    assert ask(http, model="a", stream=True).text.endswith("data: [DONE]\n\n")
    assert ask(http, model="gpt-4o").json()["error"]["code"] == "model_not_found"
    assert http.post("/v1/chat/completions", content=b"{\xff").status_code == 400
    alone = client_of(model=model.source)
    assert ask(alone, model=alone.get("/v1/models").json()["data"][0]["id"]).json()["memcap"]["bank_version"] is None
