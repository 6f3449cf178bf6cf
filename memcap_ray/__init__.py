"""memcap: an image captioner that can be taught, corrected and asked for its evidence without retraining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memcap_ray.core.systems import require_supported_system

if TYPE_CHECKING:
    from memcap_ray.captioner import Captioner
    from memcap_ray.core.errors import InputError, MemcapError

__all__ = ["Captioner", "InputError", "MemcapError"]

_MODULES = {"Captioner": "captioner", "InputError": "core.errors", "MemcapError": "core.errors"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `memcap --help` and the data commands never wait for torch.
    if name == "Captioner":
        require_supported_system()
    if name in _MODULES:
        return getattr(import_module(f"memcap_ray.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
