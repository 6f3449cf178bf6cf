"""Typed configuration from a YAML file and KEY=VALUE overrides."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location

_PLAIN = re.compile(r"true|false|[-+]?(0|[1-9][\d_]*|0x[\da-f]+|[\d_]*\.\d*(e[-+]\d+)?)", re.IGNORECASE)
T = TypeVar("T")


class Section(BaseModel):
    """The base class of every config block. Each block is defined beside the code that it configures."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


def shipped_configs() -> dict[str, Path]:
    """Return the shipped config files by name. They are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def load_config(kind: type[SectionT], source: str | None, overrides: Sequence[str] = ()) -> SectionT:
    """Read, override and validate a config. `source` is a file or a shipped config's name; None gives the defaults."""
    fields = _read(source) if source else {}
    for override in overrides:
        _override(fields, override)
    return validate(kind, fields)


def refuse_lost_overrides(overrides: Sequence[str]) -> None:
    """Refuse an override that would undo an earlier one: of the same key, or of a key within its block."""
    for place, later in enumerate(overrides):
        key = later.partition("=")[0]
        for earlier in overrides[:place]:
            if earlier != later and earlier.startswith((f"{key}=", f"{key}.")):
                raise InputError(f"{later} would undo {earlier}: give each key once, and a list as KEY=[a,b]")


def validate(kind: type[SectionT], fields: dict[str, Any]) -> SectionT:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        known = list(_keys(kind))
        same_leaf = [name for name in known if name.rpartition(".")[2] == problem["loc"][-1]]
        close = same_leaf or difflib.get_close_matches(key, known, n=1, cutoff=0.5)
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise InputError(f"unknown config key {key!r}{hint}")
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "value_error":
        raise InputError(f"config {key}: {reason}" if key else reason)
    raise InputError(f"config key {key!r} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}")


class _Loader(yaml.SafeLoader):
    def construct_plain(self, node: yaml.ScalarNode) -> Any:
        """Keep ambiguous scalars as text, for the key's type to convert: YAML reads 007 as 7, 010 as 8, no as false."""
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node) if _PLAIN.fullmatch(node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # A second `train:` block would otherwise replace the first without a word.
        names = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in names[:place]:
                raise yaml.YAMLError(f"duplicate key {key.value!r} on line {key.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_plain)


def _read(source: str) -> dict[str, Any]:
    file, shipped = Location(source), shipped_configs()
    if not file.exists() or file.is_folder():
        name = source.removeprefix("configs/").removesuffix(".yaml")
        if name not in shipped:
            raise InputError(f"config {source} does not exist; the shipped ones are {', '.join(shipped)}")
        file = Location(shipped[name])
    data = file.read_bytes()
    try:
        fields = yaml.load(data, _Loader) or {}
    except yaml.reader.ReaderError as error:
        raise InputError(f"{file} is not plain UTF-8 text (see position {error.position}): save it as UTF-8") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        pasted = ". It holds no-break spaces, which YAML does not take for spaces" if "\xa0".encode() in data else ""
        raise InputError(f"{file} is not valid YAML: {problem}{pasted}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{file} must hold keys and values, such as `train: {{epochs: 3}}`")
    return fields


def _override(fields: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"expected KEY=VALUE, such as train.epochs=3, but got {override!r}")
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(fields.get(parent), dict):
            fields[parent] = {}
        fields = fields[parent]
    try:
        fields[leaf] = yaml.load(text, _Loader) if text == "null" or text.startswith(("[", "{")) else text
    except yaml.YAMLError:
        raise InputError(f"the value of {key} is not a valid list or mapping: {text}") from None


def _keys(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + name
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from _keys(inner, f"{prefix}{name}.")


class Plugin(Section):
    path: str
    """As in `my_package.models:MyDecoder`."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for its constructor."""

    def build(self, base: type[T], **given: Any) -> T:
        return self.find(base, given)(**given, **self.options)

    def find(self, base: type[T], given: Collection[str]) -> Callable[..., T]:
        """Import and check the class. It must be a subclass of `base`, because a model's folder can name any path."""
        try:
            plugin_class = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"cannot import {self.path}: {error}. Install its package, or put its folder on PYTHONPATH"
            ) from None
        if not (isinstance(plugin_class, type) and base in plugin_class.__mro__):
            raise InputError(f"{self.path} is not a subclass of memcap_ray.plugins.{base.__name__}")
        if missing := sorted(getattr(plugin_class, "__abstractmethods__", ())):
            raise InputError(f"{self.path} lacks {', '.join(missing)}")
        try:
            inspect.signature(plugin_class).bind(**dict.fromkeys(given), **self.options)
        except TypeError as error:
            raise InputError(f"cannot call {self.path} with {', '.join([*given, *self.options])}: {error}") from None
        return plugin_class
