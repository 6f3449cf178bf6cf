"""`memcap score`, for any system's captions."""

from typing import TYPE_CHECKING, Annotated

import typer

from memcap_ray.cli.options import AsJson, column, given, print_json
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log

if TYPE_CHECKING:
    from memcap_ray.metrics.files import Pairs


def score(
    predictions: Annotated[str, typer.Argument(help="A table that `caption --out` wrote, or COCO results.")],
    references: Annotated[str, typer.Argument(help="A dataset's folder, or any source that `data import` reads.")],
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="Other predictions for the same images, for a paired test.")
    ] = None,
    as_json: AsJson = False,
    meteor: Annotated[bool, typer.Option(help="METEOR is the slow score, and takes up to 2 GB.")] = True,
    caption_column: Annotated[
        list[str] | None, column("A column of the references' captions. May be repeated.")
    ] = None,
    image_column: Annotated[str | None, column("Their column of images, if it has an unusual name.")] = None,
    id_column: Annotated[str | None, column("Their column of ids, if it has an unusual name.")] = None,
    records: Annotated[str | None, typer.Option(metavar="PATH", help="A JMESPath to their records in JSON.")] = None,
    sheet: Annotated[str | None, column("Their sheet in a workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of their text, such as cp1252. Default: UTF-8.")] = None,
) -> None:
    """Score a file of captions: CIDEr, BLEU-1 to 4, METEOR and ROUGE-L, on the papers' scale (x100)."""
    from memcap_ray.data.config import ImportOptions
    from memcap_ray.metrics.coco import score_captions
    from memcap_ray.metrics.files import read_pairs

    columns = given(caption_column=caption_column, image_column=image_column, id_column=id_column)
    options = ImportOptions(**columns, records=records, sheet=sheet, encoding=encoding)
    pairs = read_pairs(predictions, references, options)
    if pairs.unpredicted:
        total = len(pairs.ids) + pairs.unpredicted
        log.warning("No prediction for %d of the %d referenced images, which are left out", pairs.unpredicted, total)
    if against:
        return _compare(pairs, read_pairs(against, references, options), meteor, as_json)
    scores = score_captions(pairs.captions, pairs.references, meteor)
    if as_json:
        details = {"tokenizer": scores.tokenizer, "images": len(pairs.ids), "unpredicted": pairs.unpredicted}
        print_json({**scores.overall, **details})
        return
    for name, value in scores.overall.items():
        print(f"{name:<10}{value:7.2f}")
    print(f"{'images':<10}{len(pairs.ids):7}\n{'tokenizer':<10}{scores.tokenizer:>7}")


def _compare(pairs: "Pairs", other: "Pairs", meteor: bool, as_json: bool) -> None:
    from memcap_ray.metrics.coco import Scorer, paired_bootstrap, paired_p_value

    if unpaired := sorted(set(pairs.ids) ^ set(other.ids)):
        raise InputError(
            f"a paired test needs predictions for the same images, and {len(unpaired)} are in one file only, "
            f"such as {unpaired[0]!r}"
        )
    with Scorer(pairs.references) as scorer:
        ours, theirs = scorer.score(pairs.captions, meteor), scorer.score(other.captions, meteor)
    gain, low, high = paired_bootstrap(ours.per_image_cider, theirs.per_image_cider)
    p_value = paired_p_value(ours.per_image_cider, theirs.per_image_cider)
    if as_json:
        details = {"tokenizer": ours.tokenizer, "images": len(pairs.ids), "unpredicted": pairs.unpredicted}
        test = {"CIDEr": gain, "interval": [low, high], "p_value": p_value}
        print_json({**ours.overall, **details, "against": theirs.overall, "gain": test})
        return
    print(f"{'':10}{'these':>7}{'against':>9}")
    for name in (name for name in ours.overall if name in theirs.overall):
        print(f"{name:<10}{ours.overall[name]:7.2f}{theirs.overall[name]:9.2f}")
    print(f"{'images':<10}{len(pairs.ids):7}\n{'tokenizer':<10}{ours.tokenizer:>7}")
    print(f"Gain: {gain:+z.2f} CIDEr (95% interval {low:+z.2f} to {high:+z.2f}), p = {p_value:.2g}")
