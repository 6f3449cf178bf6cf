"""Fei's scale experiment: the score against the bank's size, with the same model and the same settings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memcap_ray.core.progress import log
from memcap_ray.evaluation.scoring import caption_split, copying_control
from memcap_ray.evaluation.split import Split
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.metrics.coco import Scorer, paired_bootstrap
from memcap_ray.models.store import Model
from memcap_ray.pipeline.splits import open_memory
from memcap_ray.runtime import Runtime

_LEAST_IMAGES = 2
"""With each image left out in turn, a bank of one would have nothing to say of it."""


def scores_by_size(
    model: Model, bank: Bank, split: Split, fractions: Sequence[float], no_memory: list[str] | None, runtime: Runtime
) -> list[dict[str, Any]]:
    """Score nested parts of a bank, by hiding the rest of it. The parts are those that `memory.images` would choose.

    With the captions of the model alone, `no_memory`, each row has the gain over them, and its interval is the gain's.
    """
    tables = (bank.live(record).images(["hash"]) for record in bank.manifest.segments)
    hashes = sorted({content_hash for table in tables for content_hash in table["hash"].to_pylist()})
    sizes = sorted({min(len(hashes), max(_LEAST_IMAGES, round(share * len(hashes)))) for share in fractions})
    rows = []
    with Scorer(split.references) as scorer:
        alone_I = scorer.cider(no_memory) if no_memory else None
        for size in sizes:
            with open_memory(model, bank.hiding(hashes[size:]), [split], runtime) as memory:
                captions = runtime.decode(partial(_captions, split), model, memory, split.dataset.location)
                copied = copying_control(scorer, split, memory)[1]
            ours_I = scorer.cider(captions)
            gain, *interval = paired_bootstrap(ours_I, 0 * ours_I if alone_I is None else alone_I)
            row = {"images": size, "CIDEr": float(ours_I.mean()), "nearest_images": float(scorer.cider(copied).mean())}
            row |= {} if alone_I is None else {"gain": gain, "no_memory": float(alone_I.mean())}
            rows.append(row | {"interval": interval})
            log.info("With %d images in the bank, CIDEr is %.1f", size, row["CIDEr"])
    return rows


def _captions(split: Split, model: Model, memory: Memory | None) -> list[str]:
    return caption_split(model, split, memory)
