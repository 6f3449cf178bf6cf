"""A user's own class, named in a config by its import path."""

import inspect
import pkgutil
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import JsonValue

from memcap_ray.core.config import Section
from memcap_ray.core.errors import InputError

T = TypeVar("T")


class Plugin(Section):
    path: str
    """As in `my_package.models:MyDecoder`."""
    options: dict[str, JsonValue] = {}  # noqa: RUF012
    """Keyword arguments for its constructor."""

    def build(self, base: type[T], **given: Any) -> T:
        return self.find(base, given)(**given, **self.options)

    def find(self, base: type[T], given: Collection[str]) -> Callable[..., T]:
        """A model's folder names its plug-ins too, so nothing but a subclass of `base` is ever called."""
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"cannot import {self.path}: {error}. Install its package, or put its folder on PYTHONPATH"
            ) from None
        if not (isinstance(found, type) and base in found.__mro__):
            raise InputError(f"{self.path} is not a subclass of memcap_ray.plugins.{base.__name__}")
        if missing := sorted(getattr(found, "__abstractmethods__", ())):
            raise InputError(f"{self.path} lacks {', '.join(missing)}")
        try:
            inspect.signature(found).bind(**dict.fromkeys(given), **self.options)
        except TypeError as error:
            raise InputError(f"cannot call {self.path} with {', '.join([*given, *self.options])}: {error}") from None
        return found
