"""`memcap score`, for any system's captions."""

from typing import Annotated

import typer

from memcap_ray.cli.options import AsJson, print_json
from memcap_ray.core.progress import log


def score(
    predictions: Annotated[str, typer.Argument(help="COCO results: a JSON list of image_id and caption.")],
    references: Annotated[str, typer.Argument(help="COCO caption annotations, or a memcap dataset's folder.")],
    as_json: AsJson = False,
    meteor: Annotated[bool, typer.Option(help="METEOR is the slow score, and takes up to 2 GB.")] = True,
) -> None:
    """Score a file of captions: CIDEr, BLEU-1 to 4, METEOR and ROUGE-L, on the papers' scale (x100)."""
    from memcap_ray.metrics.coco import score_captions
    from memcap_ray.metrics.files import read_pairs

    pairs = read_pairs(predictions, references)
    if pairs.unpredicted:
        total = len(pairs.ids) + pairs.unpredicted
        log.warning("No prediction for %d of the %d referenced images, which are left out", pairs.unpredicted, total)
    scores = score_captions(pairs.captions, pairs.references, meteor)
    if as_json:
        facts = {"tokenizer": scores.tokenizer, "images": len(pairs.ids), "unpredicted": pairs.unpredicted}
        print_json({**scores.overall, **facts})
        return
    for name, value in scores.overall.items():
        print(f"{name:<10}{value:7.2f}")
    print(f"{'images':<10}{len(pairs.ids):7}\n{'tokenizer':<10}{scores.tokenizer:>7}")
