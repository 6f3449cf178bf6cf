"""The page in Chromium, over the real routes and engine. Each server is under a route prefix."""

import asyncio
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api
from memcap_ray.serving.tokens import BankTokens
from tests.browser import CAPTION_TOKEN, TOKEN, chromium, give_token, watched_tab


@pytest.fixture(scope="module")
def site():
    app, listener = FastAPI(), socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with chromium() as browser:
        thread.start()
        yield SimpleNamespace(app=app, url=f"http://127.0.0.1:{listener.getsockname()[1]}", browser=browser)
    server.should_exit = True
    thread.join()


@pytest.fixture
def own_bank(bank, tmp_path):
    return str(shutil.copytree(bank.path, tmp_path / "memory"))


@pytest.fixture
def visit(site, tmp_path):
    home = f"{site.url}/{tmp_path.name}/"

    def serve_and_open(model, memory=None, token=TOKEN, signs_in=True, **settings):
        engine = Engine(ServeConfig(model=model.source, memory=memory, shard_replicas=0, **settings))

        async def submit(job):
            return (await asyncio.to_thread(engine.caption, [job]))[0]

        site.app.mount(
            f"/{tmp_path.name}",
            create_api(engine, submit, {"default": BankTokens(token or "", CAPTION_TOKEN if token else "")}),
        )
        tab.engine = engine
        tab.goto(f"{home}#evidence")
        if token and signs_in:
            give_token(tab)
            expect(tab.locator("#evidenceView")).to_be_visible()
        return tab

    with watched_tab(site.browser, home) as tab:
        yield serve_and_open
