"""What programs can rely on, one fact a line: commands, config keys, the Python API and the HTTP API.

`python -m tests.compat.surface` adds the new facts to the snapshots. It never takes one out.
"""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import Mock

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

SNAPSHOTS = Path(__file__).parent / "snapshots"


def cli(command=None, name="memcap"):
    command = command or typer.main.get_command(import_module("memcap_ray.cli.main").app)
    yield name
    for place, argument in enumerate(one for one in command.params if one.param_type_name == "argument"):
        yield f"{name} argument {place}: {argument.name}"
    for option in (one for one in command.params if one.param_type_name == "option"):
        for flag in option.opts + option.secondary_opts:
            yield f"{name} {flag}"
            if not option.required:
                yield f"{name} {flag} defaults to {option.default}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from cli(inner, f"{name} {word}")


def _kinds(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from _kinds(inner)


def _keys(section, prefix):
    for name, field in section.model_fields.items():
        yield prefix + name
        default = field.get_default(call_default_factory=True)
        if isinstance(default, bool | int | float | str):
            yield f"{prefix}{name} defaults to {default}"
        elif isinstance(default, list | tuple):
            yield f"{prefix}{name} defaults to {json.dumps(to_jsonable_python(default))}"
        for kind in _kinds(field.annotation):
            if isinstance(kind, str):
                yield f"{prefix}{name} can be {kind}"
            elif inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")


def config():
    yield from _keys(import_module("memcap_ray.recipe").RunConfig, "")
    yield from _keys(import_module("memcap_ray.serving.config").ServeConfig, "serve: ")
    yield from (f"shipped: {name}" for name in import_module("memcap_ray.core.config").shipped_configs())


def _fields(annotation):
    for kind in filter(dataclasses.is_dataclass, _kinds(annotation)):
        for name, inner in get_type_hints(kind).items():
            yield f"{kind.__name__}.{name}"
            yield from _fields(inner)


def _arguments(name, signature):
    for place, one in enumerate(signature.parameters.values()):
        by_name = one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD)  # no caller can depend on where these stand
        yield f"{name} {'keyword' if by_name else f'argument {place}'}: {one.replace(annotation=one.empty)}"


def python():
    yield from _arguments("import_dataset", inspect.signature(import_module("memcap_ray.data.importer").import_dataset))
    for module in map(import_module, ["memcap_ray", "memcap_ray.plugins"]):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            kind = getattr(module, name)
            yield from _fields(kind)
            for method in (key for key in vars(kind) if key[0] != "_" and callable(getattr(kind, key))):
                signature = inspect.signature(getattr(kind, method))
                yield from _arguments(f"{name}.{method}", signature)
                yield from _fields(signature.return_annotation)


def _values(name, schema):
    yield from (f"{name} can be {json.dumps(one['type'])}" for one in schema.get("anyOf", [schema]) if "type" in one)
    if "default" in schema:
        yield f"{name} defaults to {json.dumps(schema['default'])}"


def openapi():
    create = import_module("memcap_ray.serving.routes").create_api
    description = create(*[Mock()] * len(inspect.signature(create).parameters)).openapi()  # no request is made
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} answers {status}" for status in operation["responses"])
            for one in operation.get("parameters", ()):
                yield f"{route} takes {one['name']}"
                yield from _values(f"{route} parameter {one['name']}", one["schema"])
            for kind, body in operation.get("requestBody", {}).get("content", {}).items():
                yield f"{route} takes {kind}"
                for key, value in body["schema"].get("properties", {}).items():
                    required = key in body["schema"]["required"]
                    yield f"{route} form field {key} is {'required' if required else 'optional'}"
                    yield from _values(f"{route} form field {key}", value)
    for name, schema in description["components"]["schemas"].items():
        for key, value in schema.get("properties", {}).items():
            yield f"{name}.{key}"
            yield from _values(f"{name}.{key}", value)


SURFACES = (cli, config, python, openapi)


def snapshot(surface):
    file = SNAPSHOTS / f"{surface.__name__}.txt"
    return file, set(file.read_text().splitlines() if file.exists() else ())


if __name__ == "__main__":
    SNAPSHOTS.mkdir(exist_ok=True)
    for surface in SURFACES:
        file, facts = snapshot(surface)
        file.write_text("".join(f"{fact}\n" for fact in sorted(facts | set(surface()))))
