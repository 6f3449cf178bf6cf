"""A server whose model is behind an endpoint."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from fastapi.testclient import TestClient

from benchmarks.models.stand_in import failure
from memcap_ray import Captioner
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import CaptionJob, Engine
from memcap_ray.serving.schemas import CaptionOptions
from memcap_ray.serving.service import Service
from memcap_ray.serving.tokens import BankTokens
from tests.serving.walk import bearer
from tests.support import copy_of

MODEL = "openai:seer"


def test_it_captions_takes_a_correction_and_keeps_the_endpoints_faults_to_its_log(
    client_of, endpoint, own_bank, photos
):
    http = client_of("token", model=MODEL, memory=str(own_bank))
    answer = http.post("/v1/caption?evidence=true", content=photos[0].read_bytes()).json()
    assert answer["caption"] == "A red ring." and all(word["reason"] for word in answer["words"][:3])

    fixed = http.post(
        "/v1/memory/examples", files={"image": photos[0].read_bytes()}, data={"caption": "Mine.", "pin": "true"}
    )
    assert (fixed.json()["before"], fixed.json()["after"], len(endpoint.requests)) == ("A red ring.", "Mine.", 1)

    endpoint.reply = lambda request: "I cannot describe this."
    refused = http.post("/v1/caption", content=photos[1].read_bytes())
    assert refused.status_code == 422 and "the model refused" in refused.json()["error"]
    for status in (401, 503):
        endpoint.reply = lambda request, status=status: failure(status, "No")
        down = http.post("/v1/caption", content=photos[1].read_bytes())
        assert down.status_code == 503 and endpoint.address not in down.text
    fixed = http.post(
        "/v1/memory/examples", files={"image": photos[1].read_bytes()}, data={"caption": "Too.", "pin": "true"}
    )
    assert (fixed.json()["before"], fixed.json()["after"]) == ("", "Too.")


def test_no_prompt_holds_another_banks_example(endpoint, own_bank, photos, tmp_path):
    banks = {"one": str(own_bank), "two": str(shutil.copytree(own_bank, tmp_path / "two"))}
    for name, bank in banks.items():
        Captioner.load(memory=bank).add([photos[0].read_bytes()], [f"Secret of {name}"])
    endpoint.reply = lambda request: " ".join(name for name in banks if f"Secret of {name}" in request.text)
    jobs = [CaptionJob(copy_of(photos[0], 0.9, 90), None, CaptionOptions(), name) for name in banks]
    answers = Engine(ServeConfig(model=MODEL, banks=banks)).caption(jobs)
    assert [answer["caption"] for answer in answers] == ["one", "two"]


def test_a_request_that_hangs_holds_up_no_other_caption_and_no_edit(endpoint, own_bank, photos):
    hanging = threading.Event()

    def reply(request):
        if "slowly" in request.text:
            hanging.set()
            endpoint.stopped.wait()
        return "A red ring, slowly."

    endpoint.reply = reply
    service = Service(Engine(ServeConfig(model=MODEL, memory=str(own_bank))), {"default": BankTokens("token")})
    with ThreadPoolExecutor(2) as clients, TestClient(service.api, "http://127.0.0.1", headers=bearer("token")) as http:
        try:
            slow = clients.submit(http.post, "/v1/caption?require=slowly", content=photos[0].read_bytes())
            assert hanging.wait(60)
            quick = clients.submit(http.post, "/v1/caption", content=photos[1].read_bytes())
            assert quick.result(60).status_code == 200
            fix = {"files": {"image": photos[2].read_bytes()}, "data": {"caption": "Mine.", "pin": "true"}}
            assert clients.submit(http.post, "/v1/memory/examples", **fix).result(60).json()["after"] == "Mine."
            assert not slow.done()
        finally:
            endpoint.stopped.set()
        assert slow.result(60).json()["caption"] == "A red ring, slowly."
    service.stop()
