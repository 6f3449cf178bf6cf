"""The routes over a real engine with no bank, which needs no cluster."""

import io

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api
from memcap_ray.serving.schemas import MAX_BODY_BYTES, Answer, Problem


@pytest.fixture(scope="module")
def http(model):
    engine = Engine(ServeConfig(model=str(model.location)))

    async def submit(job):
        return engine.caption([job])[0]

    with TestClient(create_api(engine, submit)) as client:
        yield client


def test_a_model_is_served_without_a_bank(http, model, photos):
    response = http.post("/v1/caption?evidence=true&beam=2", files={"image": ("été.png", photos[0].read_bytes())})
    expected = Captioner.load(model.location).explain(photos[0], beam=2).to_dict()
    origin = {"model": model.fingerprint, "bank_version": None, "degraded": False}
    assert response.json() == {"image": "été.png", **expected, **origin}
    assert Answer.model_validate_json(response.text).words
    assert http.get("/healthz").json()["status"] == "ok"
    assert http.get("/v1/memory").status_code == 404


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


def test_the_description_lists_what_is_served(http):
    paths = http.get(http.get("/", headers={"accept": "application/json"}).json()["openapi"]).json()["paths"]
    assert set(paths) > {"/", "/healthz", "/v1/caption", "/v1/memory"}
    caption = paths["/v1/caption"]["post"]
    assert set(caption["responses"]) == {"200", "400", "408", "413", "422", "503"}
    assert caption["responses"]["422"]["content"]["application/json"]["schema"]["$ref"].endswith("/Problem")
    assert {"evidence", "beam"} < {parameter["name"] for parameter in caption["parameters"]}
    assert http.get("/elsewhere").json() == {"error": "Not Found"}
