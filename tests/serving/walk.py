"""A sound request for every route of the server, so that a test can try them all as some caller."""

import base64
from unittest.mock import Mock

from fastapi.routing import iter_route_contexts

from memcap_ray.serving.routes import create_api


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def chat_about(photo):
    url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def every_route():
    """The methods and paths that the application answers, whether the OpenAPI document has them or not."""
    api = create_api(Mock(), Mock(), {})
    routes = {(method, route.path_format) for route in iter_route_contexts(api.routes) for method in route.methods}
    described = {(method.upper(), path) for path, methods in api.openapi()["paths"].items() for method in methods}
    assert described < routes
    return sorted(routes, key=lambda route: (route[0] == "DELETE", route))


def walk(http, token, bank, photo, record_id):
    """Ask every route about this bank, photo and record, and return the responses by route."""
    form = {"files": {"image": photo.read_bytes()}, "data": {"caption": "An intruder's words"}}
    chat = {"model": bank, "messages": chat_about(photo), "memcap": {"evidence": True}}
    bodies = {
        "/v1/caption": {"content": photo.read_bytes()},
        "/v1/chat/completions": {"json": chat},
        "/v1/facts/table": {"content": "image,brand\na.png,Kite"},
        "/v1/memory/corrections": form,
        "/v1/memory/examples": form,
    }
    options = {"/v1/caption": {"evidence": True}, "/v1/memory/rollback": {"version": 2}}
    return {
        (method, path): http.request(
            method,
            path.format(id=record_id, model=bank, version=3),
            params=options.get(path, {}) | ({"bank": bank} if bank else {}),
            headers={"Authorization": ""} | bearer(token),
            **(bodies.get(path, {}) if method == "POST" else {}),
        )
        for method, path in every_route()
    }
