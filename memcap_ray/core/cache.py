"""This machine's cache. All that is in it can be made again."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location

CACHE_VARIABLE = "MEMCAP_CACHE_DIR"

T = TypeVar("T")


def cache_root() -> str:
    return os.environ.get(CACHE_VARIABLE) or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/memcap"


def cache_folder(*names: str) -> Path:
    return Path(cache_root(), *names).expanduser()


def remembered(file: Path, make: Callable[[], T]) -> T:
    """Return the value in a JSON file, or else make it and store it. Where that fails, it is made each time."""
    with suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    value = make()
    with suppress(OSError, InputError):
        Location(file).write_text(json.dumps(value))
    return value
