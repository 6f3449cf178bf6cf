"""A model behind an endpoint, served by Ray Serve."""

import os
import subprocess
import sys

import httpx
import pytest

from memcap_ray.core.cache import CACHE_VARIABLE
from memcap_ray.memory.bank.store import Bank

pytestmark = pytest.mark.cluster


def test_a_replica_asks_the_endpoint_with_the_users_key_and_the_banks_examples(
    endpoint, own_bank, photos, free_port, tmp_path
):
    port, key = free_port(), "the-key-of-this-test"
    command = [sys.executable, "-c", "from memcap_ray.cli.main import main; main()", "serve", "--ray"]
    command += ["--model", "openai:seer", "--memory", str(own_bank), "--port", str(port)]
    environment = {**os.environ, "OPENAI_API_KEY": key, CACHE_VARIABLE: str(tmp_path / "cache")}
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            assert process.stdout.readline().startswith("Serving at"), (tmp_path / "log").read_text()
            answer = http.post("/v1/caption", content=photos[0].read_bytes()).json()
        finally:
            process.terminate()
    [request] = endpoint.requests
    assert answer["caption"] == "A red ring." and request.authorization == f"Bearer {key}"
    assert any(caption in request.text for image in Bank(own_bank).images() for caption in image.captions)
    assert key not in (tmp_path / "log").read_text()
