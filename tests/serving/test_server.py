"""One real `memcap serve` process, embedded or with its private cluster. The last test stops it."""

import base64
import json
import os
import re
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import openai
import psutil
import pytest
from playwright.sync_api import expect

from memcap_ray import Captioner
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.methods.mixture import Mixing
from memcap_ray.serving.schemas import MAX_BODY_BYTES, Answer
from tests.browser import chromium, give_token, notice, watched_tab
from tests.serving.walk import bearer, every_route, walk

TOKEN = "a token for this test"


ON_RAY = pytest.param("ray", marks=pytest.mark.cluster)
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; "
"""Makes any import of Ray fail."""


@pytest.fixture(scope="module", params=["embedded", ON_RAY])
def server(request, model, bank, free_port, tmp_path_factory):
    on_ray = request.param == "ray"
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    for name in ("memory", "other"):
        shutil.copytree(bank.path, folder / name)
    script = "from memcap_ray.cli.main import main; main()"
    command = [sys.executable, "-c", *([script, "serve", "--ray"] if on_ray else [WITHOUT_RAY + script, "serve"])]
    command += ["--model", str(model.location), "--memory", "memory", "--bank", "other=other", "--port", str(port)]
    environment = {**os.environ, "MEMCAP_API_TOKEN": f"{TOKEN}\n", "MEMCAP_API_TOKEN_OTHER": "another"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, headers=bearer(TOKEN)) as http,
    ):
        try:
            assert process.stdout.readline() == f"Serving at {http.base_url}\n", (folder / "log").read_text()
            assert f"curl -F image=@photo.jpg {http.base_url}/v1/caption" in process.stdout.readline()
            local = Captioner.load(model.location, folder / "memory")
            yield SimpleNamespace(
                http=http, process=process, bank=folder / "memory", local=local, log=folder / "log", on_ray=on_ray
            )
        finally:
            process.terminate()


def post(server, photo, **options):
    return server.http.post("/v1/caption", params=options, files={"image": (photo.name, photo.read_bytes())})


def rounded(value):
    """A batch's arithmetic differs from a single image's in the last bits."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def eventually(request, seconds=120):
    deadline = time.monotonic() + seconds
    while (response := request()).status_code == 503 and time.monotonic() < deadline:
        time.sleep(0.2)
    return response


def shard_processes(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in children if is_alive(child) and "ray::ShardActor" in "".join(child.cmdline())]


def only_on_ray(server):
    if not server.on_ray:
        pytest.skip("the embedded server has no actor and no proxy")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_it_is_ready_when_it_says_so(server, model, cli):
    version = Bank(server.bank).version
    assert server.http.get("/healthz").json() == {"status": "ok", "model": model.fingerprint, "bank_version": version}
    summary, info = server.http.get("/v1/memory").json(), json.loads(cli("memory", "info", server.bank, "--json").out)
    assert (summary.pop("editable"), summary.pop("redacted")) == (True, False)
    assert summary == {key: info[key] for key in summary}
    assert len(shard_processes(server)) == (summary["shards"] if server.on_ray else 0)


def test_cli_python_and_http_give_the_same_caption(server, model, photos, cli):
    origin = {"model": model.fingerprint, "bank_version": Bank(server.bank).version, "degraded": False}
    for photo in photos[:3]:
        line = cli("caption", photo, "--model", model.location, "--memory", server.bank, "--evidence", "--json").out
        response = post(server, photo, evidence=True)
        assert response.json() == rounded({**json.loads(line), "image": photo.name, **origin})
        assert response.json()["words"] == rounded(server.local.explain(photo).to_dict()["words"])
        assert Answer.model_validate_json(response.text).words[0].tokens[0].neighbours

        raw = server.http.post("/v1/caption", content=photo.read_bytes())
        local = server.local.explain(photo)
        rated = {"confidence": local.confidence, "unfamiliar": local.unfamiliar, "truncated": local.truncated}
        assert raw.json() == {"image": None, "caption": local.caption, **rated, **origin}


def test_concurrent_requests_each_get_their_own_answer(server, photos, tmp_path):
    cut = tmp_path / "cut.png"
    cut.write_bytes(photos[0].read_bytes()[:300])  # its header is sound, so it reaches a batch
    settings = [{}, {"beam": 1}, {"sample": True, "seed": 7, "temperature": 2}, {"max_tokens": 2}]
    requests = [(photo, settings[row % 4]) for row, photo in enumerate(photos)]
    impossible = {"prefix": "a b c d e f", "max_tokens": 3}
    requests[5:5] = [(cut, {}), (photos[0], impossible)]
    with ThreadPoolExecutor(len(requests)) as pool:
        responses = list(pool.map(lambda request: post(server, request[0], **request[1]), requests))
    for (photo, options), response in zip(requests, responses, strict=True):
        if photo == cut:
            assert response.status_code == 400 and "cannot read cut.png" in response.json()["error"]
        elif options == impossible:
            assert response.status_code == 400 and "max_tokens" in response.json()["error"]
        else:
            assert response.json()["caption"] == server.local.caption(photo, **options)


def test_every_route_keeps_a_stranger_out(server, photos, scenes):
    version, record_id = Bank(server.bank).version, next(scenes.examples("train")).id
    unsigned, rival = (walk(server.http, token, "default", photos[0], record_id) for token in (None, "another"))
    assert {route: response.status_code for route, response in unsigned.items()} == dict.fromkeys(every_route(), 401)
    answered = {path for (_, path), response in rival.items() if response.status_code != 404}
    assert answered == {"/", "/metrics", "/openapi.json", "/v1/models"} and Bank(server.bank).version == version
    assert [bank["id"] for bank in rival["GET", "/v1/models"].json()["data"]] == ["other"]


def test_an_oversized_upload_is_refused(server):
    for content in bytes(MAX_BODY_BYTES + 1), (bytes(2**20) for _ in range(33)):
        response = server.http.post("/v1/caption", content=content)
        assert response.status_code == 413 and "larger than 32 MiB" in response.json()["error"]


def test_more_stalled_uploads_than_places_keep_no_caption_out(server, photos):
    """The last test also finds that their hanging up left no traceback in the log."""
    with ExitStack() as stack:
        for number in range(140):
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            head = f"POST /v1/caption HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 8"
            upload.sendall(f"{head}\r\n\r\nhalf".encode())
            if number % 35 == 34:
                assert post(server, photos[0]).status_code == 200


@pytest.mark.cluster
def test_a_lost_shard_is_reported_and_comes_back(server, photos):
    only_on_ray(server)
    shard = shard_processes(server)[0]
    shard.suspend()
    try:
        health = server.http.get("/healthz")
    finally:
        shard.kill()
    assert health.status_code == 503 and health.headers["retry-after"] and "no answer" in health.json()["error"]
    response = eventually(lambda: post(server, photos[0], evidence=True))
    assert response.json()["words"] == rounded(server.local.explain(photos[0]).to_dict()["words"])


def refusals(stack, server, count):
    """Send requests, and count those that are refused within a second. The others stay open."""
    with selectors.DefaultSelector() as answered:
        for _ in range(count):
            waiting = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            waiting.sendall(b"GET /nothing HTTP/1.1\r\nHost: a\r\n\r\n")
            answered.register(waiting, selectors.EVENT_READ)
        time.sleep(1)
        refused = [key.fileobj for key, _ in answered.select(0)]
    for connection in refused:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 503"
    return len(refused)


@pytest.mark.cluster
def test_the_page_explains_a_lost_shard_and_a_full_proxy_and_its_queue_outlasts_them(server, photos):
    only_on_ray(server)
    home, children = str(server.http.base_url), psutil.Process(server.process.pid).children(recursive=True)
    [replica] = [child for child in children if is_alive(child) and "ray::ServeReplica" in "".join(child.cmdline())]
    with chromium() as browser, watched_tab(browser, home) as tab, ExitStack() as stack:
        tab.goto(home)
        give_token(tab, TOKEN)
        shard = shard_processes(server)[0]
        shard.suspend()
        try:
            tab.set_input_files("#file", photos[0])
            expect(tab.get_by_role("alert")).to_contain_text(re.compile("No caption with memory: .*shard"))
        finally:
            shard.kill()
        expect(tab.locator(".said .label")).to_have_text(["Without memory"])
        assert eventually(lambda: post(server, photos[0])).status_code == 200
        tab.get_by_role("button", name="Try again").click()
        expect(tab.locator(".first .caption")).to_have_text(server.local.caption(photos[0]))

        # Thumbnails that are still loading would hang, and hold all the connections that the browser allows itself.
        tab.reload(wait_until="networkidle")
        replica.suspend()
        try:
            # A refusal may come while the proxy is still passing its queue on, so fill it until all are refused.
            assert any(refusals(stack, server, 100) == 100 for _ in range(30))
            tab.set_input_files("#files", photos[:2])
            expect(notice(tab, "will go on by itself: the server has too many requests waiting")).to_be_visible()
        finally:
            replica.resume()
        expect(tab.locator(".tile")).to_have_count(2)
        assert sorted(tab.locator(".tile .quote").all_inner_texts()) == sorted(server.local.caption(photos[:2]))
        expect(tab.get_by_role("alert")).to_have_count(0)


def test_the_page_and_the_openai_client_reach_a_named_bank(server, photos):
    fields, key = {"caption": "Only in the other", "pin": "true"}, {"Authorization": "Bearer another"}
    image = photos[5].read_bytes()
    stored = server.http.post("/v1/memory/examples?bank=other", data=fields, files={"image": image}, headers=key)
    assert stored.status_code == 200 and len(shard_processes(server)) == (2 if server.on_ray else 0)
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}}
    for name, token, expected in (
        ("other", "another", fields["caption"]),
        ("default", TOKEN, server.local.caption(photos[5])),
    ):
        with openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key=token) as client:
            chunks = client.chat.completions.create(
                model=name, messages=[{"role": "user", "content": [part]}], stream=True
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    with chromium() as browser, watched_tab(browser, home := str(server.http.base_url)) as tab:
        tab.goto(f"{home}/#bank")
        give_token(tab, "another")
        expect(tab.locator("#summary")).to_contain_text("1 correction")
        expect(tab.get_by_text(fields["caption"])).to_be_visible()


def test_the_next_request_sees_each_edit(server, model, photos, cli):
    def answer():
        recovered = eventually(lambda: post(server, photos[0], evidence=True)).json()
        assert recovered["bank_version"] == Bank(server.bank).version
        assert recovered["words"] == rounded(server.local.explain(photos[0]).to_dict()["words"])
        return recovered

    def edit(command, *arguments):
        assert cli("memory", command, server.bank, *arguments).code == 0
        return answer()

    before = answer()["caption"]
    text = "A <b>zeppelin</b> über Köln"
    corrected = edit("correct", "--model", model.location, "--image", photos[0], "--caption", text, "--id", "fix")
    assert (corrected["caption"], corrected["pinned"]["id"]) == (text, "fix")
    assert edit("remove", "fix")["caption"] == before
    assert edit("compact")["caption"] == before
    assert edit("reshard", "--shards", 3)["caption"] == before

    edits.set_method(server.bank, Mixing(k=1, weight=1))
    server.local.add([photos[0]], ["quokka"])
    assert len(answer()["words"][0]["tokens"][0]["neighbours"]) == 1
    assert answer()["caption"].lower().startswith("quokka")


def test_an_edit_is_on_disk_and_counted(server, photos):
    image_id, headers = "été/100% a?b#c", {"Authorization": f"Bearer {TOKEN}"}
    form = {"files": {"image": photos[1].read_bytes()}, "data": {"caption": "Over HTTP", "id": image_id, "pin": "true"}}
    assert server.http.post("/v1/memory/examples", **form, headers=bearer("wrong")).status_code == 401
    stored = eventually(lambda: server.http.post("/v1/memory/examples", **form, headers=headers)).json()
    assert stored["bank_version"] == Bank(server.bank).version and server.local.caption(photos[1]) == "Over HTTP"
    address = f"/v1/memory/examples/{quote(image_id)}"
    assert server.http.get(f"{address}/thumbnail").headers["content-type"] == "image/jpeg"
    assert server.http.delete(address, headers=headers).json()["id"] == image_id
    assert "pinned" not in eventually(lambda: post(server, photos[1])).json()

    metrics = server.http.get("/metrics").text
    assert 'memcap_request_seconds_count{route="add_example",status="401"}' in metrics
    assert "memcap_batch_size_bucket" in metrics
    assert ('memcap_shard_seconds_count{shard="0"}' in metrics) == server.on_ray


def test_a_bank_for_another_model_is_a_clear_503(server, photos, ngram_bank):
    kept = server.bank.rename(server.bank.with_name("kept"))
    assert "does not exist" in post(server, photos[0]).json()["error"]
    shutil.copytree(ngram_bank.path, server.bank)
    for response in post(server, photos[0]), server.http.get("/healthz?bank=default"):
        assert response.status_code == 503 and "was built with another model" in response.json()["error"]
    assert server.http.post("/v1/caption", content=photos[0].read_bytes(), headers=bearer("another")).is_success
    assert server.http.get("/healthz").json()["status"] == "degraded"
    shutil.rmtree(server.bank)
    kept.rename(server.bank)
    assert eventually(lambda: post(server, photos[0])).json()["caption"] == server.local.caption(photos[0])


def test_a_second_server_on_the_port_is_refused(server, model, cli, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)  # other tests' cluster is not this command's
    for flags in [], ["--ray"]:
        result = cli("serve", *flags, "--model", model.location, "--port", server.http.base_url.port)
        assert result.code == 2 and "already in use" in result.err


def test_the_embedded_server_is_one_process_with_one_port(server):
    if server.on_ray:
        pytest.skip("a cluster has many")
    process = psutil.Process(server.process.pid)
    listening = [
        tuple(connection.laddr) for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN
    ]
    assert (process.children(), listening) == ([], [("127.0.0.1", server.http.base_url.port)])


def test_sigterm_leaves_no_process(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0
    deadline = time.monotonic() + 30
    while (left := list(filter(is_alive, children))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert (len(children) > 5) == server.on_ray and not left
    assert "Traceback" not in server.log.read_text() and TOKEN not in server.log.read_text()
