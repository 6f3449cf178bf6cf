"""The page in Chromium, over the embedded server's service. Each server is under a route prefix."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from memcap_ray.serving import embedded
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.service import Service
from memcap_ray.serving.tokens import BankTokens
from tests.browser import CAPTION_TOKEN, TOKEN, chromium, give_token, watched_tab


@pytest.fixture(scope="module")
def site():
    app = FastAPI()
    with embedded.listener("127.0.0.1", 0) as listening, embedded.answering(app, listening), chromium() as browser:
        yield SimpleNamespace(app=app, url=f"http://127.0.0.1:{listening.getsockname()[1]}", browser=browser)


@pytest.fixture
def own_bank(bank, tmp_path):
    return str(shutil.copytree(bank.path, tmp_path / "memory"))


@pytest.fixture
def visit(site, tmp_path):
    home = f"{site.url}/{tmp_path.name}/"

    def serve_and_open(model, memory=None, token=TOKEN, signs_in=True, **settings):
        config = ServeConfig(model=model.source, memory=memory, **settings)
        tokens = {"default": BankTokens(token, CAPTION_TOKEN) if token else BankTokens()}
        service = Service(Engine(config), tokens)
        services.callback(service.stop)
        site.app.mount(f"/{tmp_path.name}", service.api)
        tab.engine = service.engine
        tab.goto(f"{home}#evidence")
        if token and signs_in:
            give_token(tab)
            expect(tab.locator("#evidenceView")).to_be_visible()
        return tab

    with ExitStack() as services, watched_tab(site.browser, home) as tab:
        yield serve_and_open
