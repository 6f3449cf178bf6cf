import json
import os
import re
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from fastapi.testclient import TestClient


@pytest.fixture(scope="session", autouse=True)
def _no_token_of_the_users():
    for name in [name for name in os.environ if name.startswith(("MEMCAP_API_TOKEN", "MEMCAP_CAPTION_TOKEN"))]:
        del os.environ[name]


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def photos(scenes):
    return [Path(example.image) for example in scenes.examples("test")]


@pytest.fixture(scope="session")
def client_of():
    """The routes over a real engine that needs no cluster. Every answer is held against the OpenAPI description.

    `tokens` has them by bank. A string is the default bank's full token, which the client then sends.
    """
    from memcap_ray.serving.config import ServeConfig
    from memcap_ray.serving.engine import Engine
    from memcap_ray.serving.routes import create_api
    from memcap_ray.serving.tokens import BankTokens
    from tests.serving.walk import bearer

    def make(tokens=None, **settings):
        headers = bearer(tokens) if isinstance(tokens, str) else {}
        given = {"default": BankTokens(tokens)} if headers else tokens or {}
        engine = Engine(ServeConfig(**settings))

        async def submit(job):
            return engine.caption([job])[0]

        api = create_api(engine, submit, engine.config.tokens() | given)

        def is_described(response):
            for path, methods in api.openapi()["paths"].items():
                method = response.request.method.lower()
                if (
                    re.fullmatch(
                        re.sub(r"{(id|model)}", ".+", path).replace("{version}", r"\d+"), response.request.url.path
                    )
                    and method in methods
                ):
                    kinds = methods[method]["responses"][str(response.status_code)]["content"]
                    schema = kinds[response.headers["content-type"].partition(";")[0]]["schema"]
                    if "$ref" in schema:
                        described = {**schema, "components": api.openapi()["components"]}
                        jsonschema.Draft202012Validator(described).validate(json.loads(response.read()))

        client = TestClient(api, "http://127.0.0.1", headers=headers, client=("127.0.0.1", 5000))
        client.event_hooks["response"].append(is_described)
        return client

    return make


@pytest.fixture
def own_shop(shop, tmp_path):
    """A copy of the shop's model and bank."""
    run = shutil.copytree(shop.bank.parent, tmp_path / "shop-run")
    return SimpleNamespace(source=str(run / "model"), bank=str(run / "memory"))


@pytest.fixture
def narrow_bank(ngram_bank, ngram_model, photos, tmp_path):
    """A bank of the n-gram model that has corrected the first photo, and finds any other image unfamiliar."""
    from memcap_ray import Captioner
    from memcap_ray.memory.bank import edits
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.settings import Calibration
    from memcap_ray.pipeline.memory import stored_settings

    folder = str(shutil.copytree(ngram_bank.path, tmp_path / "narrow"))
    edits.set_method(folder, stored_settings(Bank(folder)), {}, Calibration(coefficients={}, familiar_from=2))
    Captioner.load(ngram_model.source, folder).correct(photos[0], "A known ring")
    return folder


@pytest.fixture
def ngram_model_with(ngram_model, tmp_path):
    """Makes a copy of the n-gram model with other settings, which its banks still fit."""
    from memcap_ray.core.storage import Location
    from memcap_ray.models.store import Model

    def make(**settings):
        manifest = ngram_model.manifest.model_copy(deep=True)
        manifest.architecture.model = manifest.architecture.model.model_copy(update=settings)
        manifest.write(folder := Location(tmp_path / "changed-model"))
        return Model.load(folder)

    return make
