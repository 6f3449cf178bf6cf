"""The operating systems that memcap runs on."""

import sys

from memcap_ray.core.errors import InputError


def require_supported_system() -> None:
    """Refuse Windows at once. It has no POSIX file locks, so the first write would fail."""
    if sys.platform == "win32":
        raise InputError("memcap runs on Linux and macOS. On Windows, install it in WSL: start with `wsl --install`")
