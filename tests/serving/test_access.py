"""Who may see and change what: tokens, and the rules for a server that has none."""

import shutil

import httpx
import pytest
from fastapi.testclient import TestClient

from memcap_ray import Captioner
from memcap_ray.core.errors import InputError
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import Fact
from memcap_ray.serving import embedded
from memcap_ray.serving.address import check_address
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.tokens import BankTokens
from tests.serving.walk import bearer, chat_about, every_route, walk

TOKENS = {"acme": BankTokens("acme-full", "acme-captions"), "rival": BankTokens("rival-full", "rival-captions")}
CAPTION, RECORD_ID, FILE_NAME = "Unreleased zeppelin", "sku-77", "prototype.png"
ABOUT_NO_BANK = {("GET", path) for path in ("/", "/metrics", "/openapi.json", "/v1/models")}


@pytest.fixture
def banks(model, bank, photos, tmp_path):
    folders = {name: str(shutil.copytree(bank.path, tmp_path / f"{name}-folder")) for name in TOKENS}
    file = shutil.copy(photos[0], tmp_path / FILE_NAME)
    Captioner.load(model.source, folders["acme"]).correct(file, CAPTION, RECORD_ID, teach=True)
    edits.set_facts(folders["acme"], [Fact(name="brand", share=1)])
    return folders


@pytest.fixture
def http(client_of, model, banks):
    return client_of(TOKENS, model=model.source, banks=banks)


def statuses(responses):
    return {route: response.status_code for route, response in responses.items()}


def secrets_in(responses):
    everything = "".join(f"{response.headers}{response.text}" for response in responses.values())
    return {secret for secret in ("acme", CAPTION, RECORD_ID, FILE_NAME) if secret in everything}


def test_with_its_own_token_every_route_answers(http, photos):
    """The control for the tests below: the walk's requests are sound, and do find the secrets."""
    responses = walk(http, "acme-full", "acme", photos[0], RECORD_ID)
    assert set(statuses(responses).values()) == {200}
    assert secrets_in(responses) == {"acme", CAPTION, RECORD_ID, FILE_NAME}


@pytest.mark.parametrize("token", [None, "wrong", "rival-full", "rival-captions"])
def test_no_route_tells_a_stranger_anything_of_a_bank_or_that_it_exists(http, banks, photos, token):
    version = Bank(banks["acme"]).version
    responses, imagined = (walk(http, token, name, photos[0], RECORD_ID) for name in ("acme", "absent"))
    assert not secrets_in(responses) and Bank(banks["acme"]).version == version
    if token in (None, "wrong"):
        assert statuses(responses) == dict.fromkeys(every_route(), 401)
    else:
        assert statuses(responses) == dict.fromkeys(every_route(), 404) | dict.fromkeys(ABOUT_NO_BANK, 200)
    for route in responses.keys() - {("GET", "/metrics")}:
        assert responses[route].content == imagined[route].content
    assert not secrets_in(walk(http, token, None, photos[0], RECORD_ID))


def test_a_caption_token_captions_and_can_neither_list_nor_edit(http, banks, photos, scenes):
    version, responses = Bank(banks["acme"]).version, walk(http, "acme-captions", "acme", photos[0], RECORD_ID)
    assert statuses(responses) == {route: 403 if "/memory" in route[1] else 200 for route in every_route()}
    assert secrets_in(responses) == {"acme", CAPTION} and Bank(banks["acme"]).version == version
    evidence = http.post("/v1/caption?evidence=true", content=photos[1].read_bytes(), headers=bearer("acme-captions"))
    assert evidence.json()["words"] and not any(example.id in evidence.text for example in scenes.examples("train"))


def test_a_token_stands_for_its_banks_name(http, photos):
    for token, is_acme in ("acme-captions", True), ("rival-full", False):
        answer = http.post("/v1/caption", content=photos[0].read_bytes(), headers=bearer(token)).json()
        assert (answer["caption"] == CAPTION) == is_acme
        assert [bank["id"] for bank in http.get("/v1/models", headers=bearer(token)).json()["data"]] == [
            token.partition("-")[0]
        ]


def test_a_bank_that_is_named_twice_is_checked_as_it_is_used(http):
    for query, status in ("bank=acme&bank=rival", 200), ("bank=rival&bank=acme", 404):
        response = http.get(f"/v1/memory/examples?{query}", headers=bearer("rival-full"))
        assert response.status_code == status and CAPTION not in response.text


def test_health_is_open_and_names_no_bank_even_when_it_fails(client_of, model, banks):
    http = client_of({"default": TOKENS["acme"]}, model=model.source, memory=banks["acme"])
    assert http.get("/healthz").json() == {"status": "ok", "model": model.fingerprint, "bank_version": None}
    assert http.get("/healthz", headers=bearer("acme-full")).json()["bank_version"] == Bank(banks["acme"]).version
    shutil.rmtree(banks["acme"])
    stranger, owner = (http.get("/healthz", headers=bearer(token)) for token in (None, "acme-full"))
    assert (stranger.status_code, owner.status_code) == (503, 503)
    assert "acme" not in stranger.text and "acme-folder" in owner.text


def test_a_bank_with_no_token_stays_open_on_loopback_beside_one_that_has(client_of, model, banks, photos):
    http = client_of({"acme": TOKENS["acme"]}, model=model.source, banks=banks)
    assert [bank["id"] for bank in http.get("/v1/models").json()["data"]] == ["rival"]
    assert http.get("/v1/memory?bank=rival", headers=bearer("unused")).json()["editable"] is False
    responses = walk(http, None, "acme", photos[0], RECORD_ID)
    assert statuses(responses) == dict.fromkeys(every_route(), 401) | dict.fromkeys(ABOUT_NO_BANK, 200)
    assert not secrets_in(responses)
    # Through a proxy, a token opens its own bank and not the open one.
    proxied = bearer("acme-full") | {"Host": "captions.example"}
    assert [http.get(f"/v1/memory?bank={name}", headers=proxied).status_code for name in banks] == [200, 404]


def test_a_model_with_no_bank_is_guarded_too(client_of, model, photos):
    http = client_of({"default": BankTokens(caption="captions")}, model=model.source)
    for query in "", "?memory=false":
        for token, status in (None, 401), ("captions", 200):
            response = http.post(f"/v1/caption{query}", content=photos[0].read_bytes(), headers=bearer(token))
            assert response.status_code == status


@pytest.mark.parametrize(
    ("client", "headers"),
    [
        ("127.0.0.1", {"Host": "rebound.example:8000"}),
        ("127.0.0.1", {"Host": "127.0.0.1.example"}),
        ("127.0.0.1", {"Host": "[::1"}),
        ("127.0.0.1", {"Origin": "https://other.example"}),
        ("127.0.0.1", {"Origin": "http://127.0.0.1:3000"}),
        ("127.0.0.1", {"Origin": "null"}),
        ("127.0.0.1", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}),
        ("192.0.2.7", {}),
    ],
)
def test_with_no_token_every_route_refuses_another_machine_or_site(client_of, model, banks, photos, client, headers):
    app = client_of(model=model.source, memory=banks["acme"]).app
    http = TestClient(app, "http://127.0.0.1:8000", headers=headers, client=(client, 5000))
    responses = walk(http, None, None, photos[0], RECORD_ID)
    assert statuses(responses) == dict.fromkeys(every_route(), 403) and not secrets_in(responses)


def test_with_no_token_what_a_proxy_forwards_from_another_machine_is_refused(model):
    with (
        embedded.serving(ServeConfig(model=model.source), "127.0.0.1", 0) as url,
        httpx.Client(trust_env=False) as http,
    ):
        assert http.get(f"{url}/v1/models").status_code == 200
        assert http.get(f"{url}/v1/models", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 403


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.2:9", "[::1]:8000"])
def test_with_no_token_this_machine_is_answered_under_any_of_its_names(client_of, model, photos, host):
    http = client_of(model=model.source)
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert http.post("/v1/chat/completions", json={"model": "default", "messages": chat_about(photos[0])}).is_success
    assert http.post("/v1/caption", content=photos[0].read_bytes(), headers=headers).is_success
    link = {"Host": host, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert http.get("/", headers=link).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "captions.example"])
def test_other_machines_are_let_in_only_when_every_bank_has_a_token(host):
    check_address(host, TOKENS | {"programs": BankTokens(caption="captions")})
    with pytest.raises(InputError, match="set MEMCAP_API_TOKEN_MY_SHOP to a long secret"):
        check_address(host, TOKENS | {"my-shop": BankTokens()})


def test_each_bank_has_its_own_variables_and_a_stray_or_shared_one_is_named(monkeypatch):
    monkeypatch.setenv("MEMCAP_CAPTION_TOKEN", "all")
    monkeypatch.setenv("MEMCAP_API_TOKEN_MY_SHOP", "mine\n")
    monkeypatch.setenv("MEMCAP_CAPTION_TOKEN_MY_SHOP", "programs")
    config = ServeConfig(model="model", banks={"my-shop": "x", "other": "y"})
    assert config.tokens() == {"my-shop": BankTokens("mine", "programs"), "other": BankTokens()}
    assert "mine" not in repr(config.tokens())
    assert config.without_effect() == ["MEMCAP_CAPTION_TOKEN is the token of no bank here"]
    monkeypatch.setenv("MEMCAP_CAPTION_TOKEN_OTHER", "mine")
    with pytest.raises(InputError, match="MEMCAP_CAPTION_TOKEN_OTHER is the same as MEMCAP_API_TOKEN_MY_SHOP"):
        config.tokens()
