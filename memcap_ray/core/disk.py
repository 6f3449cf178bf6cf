"""Checking, before a long job, that its output will fit."""

import shutil

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 1):.0f} MB"


def require_room(where: Location, size: float, what: str) -> None:
    if not where.is_local:
        return
    free = shutil.disk_usage(next(folder for folder in (where.path, *where.path.parents) if folder.exists())).free
    if size > free:
        raise InputError(
            f"{what} need about {size_text(size)} at {where}, and only {size_text(free)} is free: make room, or write "
            "elsewhere"
        )
