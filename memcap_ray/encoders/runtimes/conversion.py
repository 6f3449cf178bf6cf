"""Converting a network for a runtime, and comparing the runtimes on this machine. The caller holds a lock."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from memcap_ray.core.progress import log
from memcap_ray.encoders.runtimes.base import Network
from memcap_ray.encoders.runtimes.converted import ConversionError, ConvertedRunner
from memcap_ray.encoders.runtimes.on_torch import TorchRunner

SMALLEST_CONVERTED = 5_000_000
"""`auto` leaves a network with fewer parameters to torch, where it already takes milliseconds."""
LEAST_COSINE = 0.98
"""A runtime whose outputs are less like torch's, on average, is not chosen."""
LEAST_GAIN = 1.15
"""A less exact runtime is chosen only if it is this many times as fast."""


class Measurement(NamedTuple):
    seconds: float
    """The CPU time for one input on one thread. Other programs disturb it far less than they do wall time."""
    cosine: float


def convert(network: Network, kind: type[ConvertedRunner]) -> None:
    """Store the network in the form that this runtime reads."""
    with _drafts(network, [kind]) as [draft]:
        _publish(draft, network)


def race(network: Network, candidates: Sequence[type[ConvertedRunner]]) -> dict[str, Any]:
    """Try the candidates, the most exact first, and store the winner's files. Return its precision, and the trials."""
    module, probe = network.build(), network.probe()
    if sum(parameter.numel() for parameter in module.parameters()) < SMALLEST_CONVERTED:
        return {"winner": None}
    expected, trials = TorchRunner(module)(probe), {}
    try:
        with _drafts(network, candidates) as drafts:
            winner, best = None, np.inf
            for draft in drafts:
                trial = trials[draft.precision] = _try(draft, probe, expected)
                if trial.cosine >= LEAST_COSINE and trial.seconds * LEAST_GAIN < best:
                    winner, best = draft, trial.seconds
            if winner:
                log.info("It will run on %s in %s", winner.runtime, winner.precision)
                _publish(winner, network)
    except ConversionError as error:  # it would fail again, so the failure is remembered too
        log.warning("Warning: %s will run in float32 on torch, since it cannot be converted: %s", network.name, error)
        return {"winner": None, "error": str(error)}
    return {"winner": winner and winner.precision, **{name: trial._asdict() for name, trial in trials.items()}}


@contextmanager
def _drafts(network: Network, kinds: Sequence[type[ConvertedRunner]]) -> Iterator[list[ConvertedRunner]]:
    """Convert the network for each runtime, in a folder that lasts as long as the block."""
    from memcap_ray.encoders.runtimes.export import export  # a network that stays on torch does without the exporter

    module, example, scratch = network.build(), network.probe()[:1], network.folder / "drafts"
    log.info("Converting %s for this CPU, which is done once", network.name)
    TorchRunner(module)(example)  # so that a network that cannot take its input says so in its own words
    shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
    drafts = [kind(scratch / kind.precision) for kind in kinds]
    try:
        with _conversion_errors():
            graph = export(module, example)
            for draft in drafts:
                draft.folder.mkdir(parents=True)
                draft.save(graph, draft.folder)
                draft.session(1, 1)(example)
        yield drafts
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _conversion_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the exporter and the runtimes have no common class of errors
        raise ConversionError(repr(error.__cause__ or error)[:500]) from error


def _try(runner: ConvertedRunner, probe: np.ndarray, expected: Sequence[np.ndarray]) -> Measurement:
    seconds, cosines = [], []
    for row in range(len(probe)):
        started = time.process_time()
        outputs = runner.session(1, 1)(probe[row : row + 1])
        seconds.append(time.process_time() - started)
        cosines.append([_cosine(ours[0], theirs[row]) for ours, theirs in zip(outputs, expected, strict=True)])
    return Measurement(min(seconds), float(np.mean(cosines, 0).min()))


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean cosine of the vectors along the last axis."""
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return float(np.mean((first * second).sum(-1) / lengths.clip(min=1e-30)))


def _publish(draft: ConvertedRunner, network: Network) -> None:
    folder = network.folder / draft.precision
    shutil.rmtree(folder, ignore_errors=True)
    draft.folder.rename(folder)
