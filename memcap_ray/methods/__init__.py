"""The ways of proposing captions. To add one, write its file here and name its class in `METHODS`."""

from collections.abc import Mapping
from typing import Any

from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError
from memcap_ray.memory.settings import MethodSettings
from memcap_ray.methods.base import Method
from memcap_ray.methods.constant import Constant
from memcap_ray.methods.copying import Copying
from memcap_ray.methods.mixture import Mixture
from memcap_ray.methods.ngram import NgramMethod
from memcap_ray.methods.prompted import Prompted
from memcap_ray.methods.sentences import Sentences
from memcap_ray.models.store import Model

METHODS: list[type[Method]] = [Mixture, Prompted, NgramMethod, Copying, Sentences, Constant]
"""A model's default method is the first that it can run."""


def method_named(name: str) -> type[Method]:
    for method in METHODS:
        if name == method.Settings.METHOD:
            return method
    raise InputError(
        f"there is no method {name!r}; there are {', '.join(method.Settings.METHOD for method in METHODS)}"
    )


def default_method(model: Model) -> type[Method]:
    return next(method for method in METHODS if not method.why_not(model))


def settings_of(name: str, fields: Mapping[str, Any]) -> MethodSettings:
    """Return a method's settings: its defaults, with these in their place."""
    kind = method_named(name).Settings
    return validate(kind, merged(kind().model_dump(), fields))


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested settings, key by key."""
    both = (key for key in under.keys() & over.keys() if isinstance(under[key], dict) and isinstance(over[key], dict))
    return {**under, **over} | {key: merged(under[key], over[key]) for key in both}
