"""The names that programs can rely on, one a line: commands, config keys, the Python API and the HTTP API.

`python -m tests.compat.surface` adds those that the manual shows to the snapshots. It never takes one out: do that by
hand, with the upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import Mock

import typer
from pydantic import BaseModel

SNAPSHOTS = Path(__file__).parent / "snapshots"


def cli(command=None, name="memcap"):
    command = command or typer.main.get_command(import_module("memcap_ray.cli.main").app)
    yield name
    for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
        for flag in option.opts + option.secondary_opts:
            yield f"{name} {flag}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from cli(inner, f"{name} {word}")


def _kinds(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from _kinds(inner)


def _keys(section, prefix):
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in _kinds(field.annotation):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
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
    for place, parameter in enumerate(signature.parameters.values()):
        by_name = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        yield f"{name} {'keyword' if by_name else f'argument {place}'}: {parameter.name}"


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


def openapi():
    create = import_module("memcap_ray.serving.routes").create_api
    description = create(*[Mock()] * len(inspect.signature(create).parameters)).openapi()  # no request is made
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            for parameter in operation.get("parameters", ()):
                yield f"{route} takes {parameter['name']}"
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} takes {key}" for key in body["schema"].get("properties", {}))
    for name, schema in description["components"]["schemas"].items():
        yield from (f"{name}.{key}" for key in schema.get("properties", {}))


SURFACES = (cli, config, python, openapi)


def snapshot(surface):
    file = SNAPSHOTS / f"{surface.__name__}.txt"
    return file, set(file.read_text().splitlines() if file.exists() else ())


def documented(surface):
    """The names that a hand-written page shows as code. The generated pages list everything, and promise nothing."""
    root = SNAPSHOTS.parents[2]
    pages = [root / "README.md", *root.glob("docs/guides/*.md"), *root.glob("docs/reference/*.md")]
    text = "".join(page.read_text() for page in pages if page.name not in ("commands.md", "config.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    shown = set(re.findall(r"[\w./{}-]+", code)) | set(re.findall(r"\w+", code))
    for fact in surface():
        name = fact.split()[-1]
        if name in shown or (surface is not config and name.rpartition(".")[2] in shown):
            yield fact


if __name__ == "__main__":
    SNAPSHOTS.mkdir(exist_ok=True)
    for surface in SURFACES:
        file, facts = snapshot(surface)
        file.write_text("".join(f"{fact}\n" for fact in sorted(facts | set(documented(surface)))))
