"""The page in Chromium, over the real routes and engine. Each server is under a route prefix."""

import asyncio
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI

from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api
from tests.browser import TOKEN, chromium, watched_tab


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

    def serve_and_open(model, memory=None, token=TOKEN, **settings):
        engine = Engine(ServeConfig(model=model.source, memory=memory, shard_replicas=0, **settings))

        async def submit(job):
            return (await asyncio.to_thread(engine.caption, [job]))[0]

        site.app.mount(f"/{tmp_path.name}", create_api(engine, submit, token))
        tab.engine = engine
        tab.goto(f"{home}#evidence")
        return tab

    with watched_tab(site.browser, home) as tab:
        yield serve_and_open
