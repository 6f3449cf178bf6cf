"""Choosing the runtime for a network, and opening its converted form from the cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memcap_ray.core.cache import CACHE_VARIABLE, cache_folder, remembered
from memcap_ray.core.cpu import cpu_flags, cpu_name, has_bf16, thread_count
from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import chosen_precision
from memcap_ray.core.progress import log
from memcap_ray.core.storage import digest
from memcap_ray.encoders.runtimes.base import Network, Runner
from memcap_ray.encoders.runtimes.converted import ConversionError, ConvertedRunner
from memcap_ray.encoders.runtimes.on_onnxruntime import OnnxInt8Runner, OnnxRunner
from memcap_ray.encoders.runtimes.on_openvino import OpenVinoRunner

_RUNNERS: list[type[ConvertedRunner]] = [OnnxRunner, OpenVinoRunner, OnnxInt8Runner]
CONVERSION_VERSION = 2
"""Raise it when a network, or the way that it is converted or described, changes."""


def network_folder(*settings: object) -> Path:
    """Return a network's folder in the cache. `settings` must identify its weights, and all else that shapes it."""
    return cache_folder("networks", digest(repr((CONVERSION_VERSION, *settings))))


def load_runner(network: Network, device: str = "cpu", precision: str | None = None) -> Runner:
    """Return the network ready to run. torch takes it on a GPU, in fp32, and wherever no other runtime can."""
    precision = chosen_precision(precision)
    candidates = {kind.precision: kind for kind in available_runners()} if device == "cpu" else {}
    if device == "cpu" and precision == "int8" and precision not in candidates:
        raise InputError("the precision int8 needs ONNX Runtime: pip install onnxruntime onnxscript")
    try:
        if precision in ("int8", "bf16") and precision in candidates:
            return _open(network, candidates[precision])
        if precision == "auto" and candidates and (winner := _winner(network, list(candidates.values()))):
            return _open(network, winner)
    except (ConversionError, OSError) as error:
        advice = f". Set {CACHE_VARIABLE} to a folder with room" if isinstance(error, OSError) else ""
        if precision != "auto":
            raise InputError(f"cannot convert {network.name} to {precision}: {error}{advice}") from None
        log.warning(
            "Warning: %s runs slowly, in float32, since it cannot be converted: %s%s", network.name, error, advice
        )
    from memcap_ray.encoders.runtimes.on_torch import TorchRunner

    return TorchRunner(network.build(), device, precision)


def available_runners() -> list[type[ConvertedRunner]]:
    """Return the runtimes that are installed and that this CPU has the instructions for, the most exact first."""
    installed = [kind for kind in _RUNNERS if find_spec(kind.package) and find_spec("onnxscript")]
    return [kind for kind in installed if kind.precision != "bf16" or has_bf16()]


def _winner(network: Network, candidates: Sequence[type[ConvertedRunner]]) -> type[ConvertedRunner] | None:
    """Return the runtime that did best on this kind of CPU, or None for torch. They are compared only once."""
    by_precision = {kind.precision: kind for kind in candidates}
    record = network.folder / f"auto-{digest(cpu_name(), *cpu_flags(), *by_precision)}.json"

    def compare() -> dict[str, Any]:
        from memcap_ray.encoders.runtimes.conversion import race  # it imports torch

        return race(network, candidates)

    with nullcontext() if record.exists() else _turn_to_convert(network):
        return by_precision.get(remembered(record, compare)["winner"])


def _open(network: Network, kind: type[ConvertedRunner]) -> ConvertedRunner:
    runner = kind(network.folder / kind.precision)
    if not _loads(runner):
        from memcap_ray.encoders.runtimes.conversion import convert

        with _turn_to_convert(network):
            if not _loads(runner):
                convert(network, kind)
    return runner


def _loads(runner: ConvertedRunner) -> bool:
    try:
        runner.session(1, thread_count())
    except Exception:  # at missing or damaged files, each runtime raises classes of its own
        return False
    return True


def _turn_to_convert(network: Network) -> AbstractContextManager:
    """Return a lock, so that of several workers that start together one converts, and the others wait for it."""
    from filelock import FileLock

    network.folder.mkdir(parents=True, exist_ok=True)
    return FileLock(network.folder / "lock")
