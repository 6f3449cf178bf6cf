"""`memcap score`, for any system's captions."""

from typing import Annotated

import typer

from memcap_ray.cli.options import AsJson, column, given, print_json
from memcap_ray.core.progress import log


def score(
    predictions: Annotated[str, typer.Argument(help="A table that `caption --out` wrote, or COCO results.")],
    references: Annotated[str, typer.Argument(help="A dataset's folder, or any source that `data import` reads.")],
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
    scores = score_captions(pairs.captions, pairs.references, meteor)
    if as_json:
        facts = {"tokenizer": scores.tokenizer, "images": len(pairs.ids), "unpredicted": pairs.unpredicted}
        print_json({**scores.overall, **facts})
        return
    for name, value in scores.overall.items():
        print(f"{name:<10}{value:7.2f}")
    print(f"{'images':<10}{len(pairs.ids):7}\n{'tokenizer':<10}{scores.tokenizer:>7}")
