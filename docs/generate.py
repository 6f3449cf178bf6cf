"""Write the reference pages from the code, and the tables of results from the recorded figures. See `make docs`."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from benchmarks.figures import recorded, with_figures
from memcap_ray.cli.main import app
from memcap_ray.recipe import RunConfig
from memcap_ray.serving.config import ServeConfig

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. -->"


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def commands(command: Any, name: str = "memcap") -> Iterator[tuple[str, Any]]:
    """Yield every command that can be run, with its full name."""
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, inner in command.commands.items():
        yield from commands(inner, f"{name} {word}")


def parameter_name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name).upper().strip("[].")
    return "/".join(parameter.opts + parameter.secondary_opts)


def usage(parameter: Any) -> str:
    """Spell a parameter for a usage line: in brackets if it is optional, and with its default if it has one."""
    text = parameter_name(parameter)
    if parameter.param_type_name == "option" and not parameter.is_flag:
        text += "=" + str((parameter.metavar or "_") if parameter.default is None else parameter.default)
    if parameter.nargs == -1 or parameter.multiple:
        text += "..."
    return text if parameter.required else f"[{text}]"


def commands_page() -> str:
    lines = [
        NOTICE,
        "# Commands",
        "",
        "A value after `=` is the flag's default, unless it is `_` or in capitals. A description that several commands",
        "share is given at the first of them.",
    ]
    described = set()
    for name, command in commands(typer.main.get_command(app)):
        line = " ".join([name, *map(usage, command.params)])
        lines += ["", f"## {name.removeprefix('memcap ')}", "", f"`{line}`", "", one_line(command.help)]
        helps = [
            f"- `{parameter_name(parameter)}`: {one_line(parameter.help)}"
            for parameter in command.params
            if parameter.help
        ]
        if new := [entry for entry in helps if entry not in described]:
            lines += ["", *new]
        described.update(helps)
    return "\n".join(lines) + "\n"


@cache
def attribute_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Return the string that follows each field in the source of a section and of its bases."""
    docstrings = {}
    for base in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        match ast.parse(inspect.getsource(base)).body:
            case [ast.ClassDef(body=body)]:
                for pair in pairwise(body):
                    match pair:
                        case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                            docstrings[name] = one_line(text)
    return docstrings


def choices(annotation: Any) -> list[str]:
    """Return the values that a field, or each item of a list field, is limited to."""
    inner = get_args(annotation)[0] if get_origin(annotation) is tuple else annotation
    return list(get_args(inner)) if get_origin(inner) is Literal else []


def subsection(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field holds. A list of sections is a value, and has no keys of its own."""
    kinds = () if get_origin(annotation) is tuple else (annotation, *get_args(annotation))
    return next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)), None)


def section_lines(section: type[BaseModel], title: str, described: set[str], prefix: str = "") -> Iterator[str]:
    """Yield a section's keys, then its subsections. Neighbouring keys with no description share a line."""
    keys, subsections = [], {}
    for name, field in section.model_fields.items():
        if inner := subsection(field.annotation):
            subsections[prefix + name] = inner
            continue
        default = (
            "" if field.is_required() or field.default_factory else f"={json.dumps(to_jsonable_python(field.default))}"
        )
        text = attribute_docstrings(section).get(name, "")
        if options := choices(field.annotation):
            text = f"{text} Choices: {', '.join(f'`{option}`' for option in options)}.".strip()
        keys.append((f"`{name}{default}`", "" if f"{name} {text}" in described else text))
        described.add(f"{name} {text}")
    yield from ["", f"## {title}", ""]
    if section.__doc__:
        yield from [one_line(section.__doc__), ""]
    for text, group in groupby(keys, key=lambda pair: pair[1]):
        yield f"- {', '.join(key for key, _ in group)}{': ' if text else ''}{text}"
    for key, inner in subsections.items():
        yield from section_lines(inner, key, described, f"{key}.")


def config_page() -> str:
    described: set[str] = set()
    lines = [
        NOTICE,
        "# Config keys",
        "",
        "Each key is shown with its default, under its section: `epochs` under `train` is `train.epochs`.",
        "A description that several sections share is given at the first of them.",
        "The last section is for a Serve config file's `args`.",
        *section_lines(RunConfig, "Top level", described),
        *section_lines(ServeConfig, "Serve arguments", described),
    ]
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    with_tables = [DOCS.parent / "README.md", *sorted((DOCS / "results").glob("*.md"))]
    filled = {page: with_figures(page.read_text(encoding="utf-8"), recorded()) for page in with_tables}
    return filled | {REFERENCE / "commands.md": commands_page(), REFERENCE / "config.md": config_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
