"""The routes over a real engine with no bank, which needs no cluster."""

import asyncio
import io
import json
import re

import httpx
import pytest
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.serving import uploads
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api, page
from memcap_ray.serving.schemas import MAX_BODY_BYTES, Answer, Problem


@pytest.fixture(scope="module")
def http(model, client_of):
    return client_of("token", model=model.source)


def test_a_model_is_served_without_a_bank(http, model, photos):
    response = http.post("/v1/caption?evidence=true&beam=2", files={"image": ("été.png", photos[0].read_bytes())})
    expected = Captioner.load(model.location).explain(photos[0], beam=2).to_dict()
    origin = {"model": model.fingerprint, "bank_version": None, "degraded": False}
    assert response.json() == {"image": "été.png", **expected, **origin}
    assert Answer.model_validate_json(response.text).words
    assert http.get("/healthz").json()["status"] == "ok"
    assert http.get("/v1/memory").status_code == http.delete("/v1/memory/examples/1").status_code == 404
    assert http.get("/v1/memory/examples/1/thumbnail").status_code == 404


def huge_png():
    file = io.BytesIO()
    Image.new("1", (10_000, 9_000)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("request_for", "status", "message"),
    [
        (lambda photo: {}, 400, "the request is empty"),
        (lambda photo: {"content": str(photo)}, 400, "not an image"),
        (lambda photo: {"files": {"image": (None, str(photo))}}, 400, "no file named `image`"),
        (lambda photo: {"files": {"file": photo.read_bytes()}}, 400, "no file named `image`"),
        (lambda photo: {"files": [("image", photo.read_bytes())] * 2}, 400, "send one image"),
        (lambda photo: {"files": {"image": photo.read_bytes()}, "data": {"beam": "2"}}, 400, "options go in the URL"),
        (lambda photo: {"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        (lambda photo: {"content": huge_png()}, 400, "more than 80,000,000 pixels"),
        (lambda photo: {"content": bytes(MAX_BODY_BYTES + 1)}, 413, "larger than 32 MiB"),
        (lambda photo: {"content": (bytes(2**20) for _ in range(33))}, 413, "larger than 32 MiB"),
        (lambda photo: {"params": {"beam": 9}}, 422, "'beam' cannot be '9': input should be less than or equal to 8"),
        (lambda photo: {"params": {"temperature": "nan"}}, 422, "'temperature' cannot be 'nan'"),
        (lambda photo: {"params": {"bean": 2}}, 422, "unknown option 'bean'"),
    ],
)
def test_a_bad_request_gets_one_message(http, photos, request_for, status, message):
    response = http.post("/v1/caption", **request_for(photos[0]))
    assert response.status_code == status and message in Problem.model_validate_json(response.text).error


def test_overload_and_a_stalled_upload_are_refused_while_the_rest_is_served(model, photos, monkeypatch):
    engine, photo = Engine(ServeConfig(model=model.source, max_requests=2)), photos[0].read_bytes()

    async def scenario():
        arrived, go = asyncio.Queue(), asyncio.Event()

        async def submit(job):
            arrived.put_nowait(job)
            await go.wait()
            return engine.caption([job])[0]

        async def stalled():
            yield photo[:10]
            await asyncio.Event().wait()

        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(create_api(engine, submit, engine.config.tokens())),
            base_url="http://localhost",
        ) as http:
            held = [asyncio.create_task(http.post("/v1/caption", content=photo)) for _ in range(2)]
            await arrived.get(), await arrived.get()
            refused = await http.post("/v1/caption", content=photo)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "2") and "busy" in refused.text
            assert (await http.get("/healthz")).status_code == 200
            go.set()
            assert [response.status_code for response in await asyncio.gather(*held)] == [200, 200]
            with monkeypatch.context() as patch:
                patch.setattr(uploads, "UPLOAD_SECONDS", 0.01)
                for _ in range(2):
                    assert (await http.post("/v1/caption", content=stalled())).status_code == 408
            assert (await http.post("/v1/caption", content=photo)).status_code == 200
            return (await http.get("/metrics")).text

    metrics = asyncio.run(asyncio.wait_for(scenario(), 60))
    for status, count in (200, 3), (408, 2), (503, 1):
        assert f'memcap_request_seconds_count{{route="caption",status="{status}"}} {count}.0' in metrics


def test_the_root_is_the_page(http):
    assert http.get("/").text == page()[0]
    assert http.get("/elsewhere").json() == {"error": "Not Found"}


def test_the_description_lists_what_is_served(http):
    described = http.get("/openapi.json").json()
    paths, examples = described["paths"], "/v1/memory/examples"
    plain = {"/", "/healthz", "/metrics", "/v1/caption", "/v1/facts", "/v1/facts/table", "/v1/memory"}
    plain |= {f"/v1/memory/{name}" for name in ("corrections", "versions", "versions/{version}", "rollback")}
    assert set(paths) == plain | {
        "/v1/models",
        "/v1/models/{model}",
        "/v1/chat/completions",
        examples,
        f"{examples}/{{id}}",
        f"{examples}/{{id}}/thumbnail",
    }
    assert set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(described))) == set(
        described["components"]["schemas"]
    )
    assert "HTTPValidationError" not in described["components"]["schemas"]
    assert {"evidence", "memory", "beam"} < {
        parameter["name"] for parameter in paths["/v1/caption"]["post"]["parameters"]
    }
    operations = [(path, operation) for path, methods in paths.items() for operation in methods.values()]
    assert all(operation["security"] for _, operation in operations)
    assert [path for path, operation in operations if {} in operation["security"]] == ["/healthz"]
    form = paths[examples]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["required"] == ["image", "caption"] and {"id", "pin"} < set(form["properties"])


def test_an_option_with_no_effect_is_named_in_the_answer(client_of, model, photos):
    client = client_of(model=model.source)
    plain, idle = (
        client.post(f"/v1/caption{query}", content=photos[0].read_bytes()) for query in ("", "?temperature=2")
    )
    assert idle.json() == plain.json() | {"warnings": ["temperature has no effect without sample"]}
