"""`memcap data`: annotations into a dataset, and back out."""

import sys
from typing import Annotated

import typer

from memcap_ray.cli.options import AsJson, Overrides, print_json

app = typer.Typer(help="Import, inspect and export datasets.", no_args_is_help=True)


@app.command("import")
def import_(
    source: Annotated[list[str], typer.Argument(help="Annotation files, or a folder that holds them.")],
    out: Annotated[str, typer.Option(help="The dataset's folder. A dataset already there is replaced.")],
    images: Annotated[str | None, typer.Option(help="The images' folder. Default: beside the source.")] = None,
    format: Annotated[
        str | None,
        typer.Option(
            help="csv, tsv, xlsx, parquet, json, jsonl, imagefolder, sidecar, webdataset, flickr8k, karpathy, "
            "coco or stanford. Default: recognised."
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The source name, by which a bank tells datasets apart. Default: from the path.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="Override the source's splits: train, val or test for every image, or hash.")
    ] = None,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Read no image files, for use with precomputed features.")
    ] = False,
    max_bad_images: Annotated[
        int | None, typer.Option(min=0, help="How many missing or unreadable images to skip. Default: 10, or 2%.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The text's encoding, such as cp1252. Default: UTF-8.")] = None,
    sheet: Annotated[str | None, typer.Option(help="A workbook's sheet. Default: the one with captions.")] = None,
    records: Annotated[
        str | None, typer.Option(metavar="PATH", help="A JMESPath to the records in a JSON document. Default: found.")
    ] = None,
    image_column: Annotated[
        str | None,
        typer.Option(help="The column of paths or embedded images. For nested records, any column may be a JMESPath."),
    ] = None,
    caption_column: Annotated[list[str] | None, typer.Option(help="A column of captions. May be repeated.")] = None,
    id_column: Annotated[str | None, typer.Option(help="The column of image ids.")] = None,
    split_column: Annotated[str | None, typer.Option(help="The column that says train, val or test.")] = None,
    group_column: Annotated[
        str | None, typer.Option(help="Keep images with one value here, such as a patient, in one hashed split.")
    ] = None,
    facts: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help='The columns to keep as facts, or "" for none. Default: all the others.'),
    ] = None,
    join: Annotated[
        bool | None,
        typer.Option(help="Read a caption file's lines, or a list's items, as one caption. Default: if they run on."),
    ] = None,
    keep_html: Annotated[bool, typer.Option("--keep-html", help="Leave tags and entities in the captions.")] = False,
    bands: Annotated[
        str | None,
        typer.Option(
            metavar="R,G,B", help="The three bands of a TIFF to show, or one, from 1. Default: those it marks."
        ),
    ] = None,
    range: Annotated[
        str | None,
        typer.Option(
            "--range", metavar="BLACK,WHITE", help="For images of more than 8 bits. Default: each image's own."
        ),
    ] = None,
) -> None:
    """Make a dataset from captions and images."""
    from memcap_ray.data.dataset import SPLITS
    from memcap_ray.data.importer import import_dataset

    dataset = import_dataset(
        source,
        out,
        images,
        format,
        name,
        split=split,
        no_images=no_images,
        max_bad_images=max_bad_images,
        encoding=encoding,
        sheet=sheet,
        image_column=image_column,
        caption_column=caption_column,
        id_column=id_column,
        split_column=split_column,
        group_column=group_column,
        facts=",".join(facts) if facts else None,
        records=records,
        join=join,
        keep_html=keep_html,
        bands=bands,
        range=range,
    )
    counts = ", ".join(f"{dataset.manifest.splits.get(part, 0):,} {part}" for part in SPLITS)
    totals = f"{dataset.count():,} images ({counts}) and {dataset.manifest.captions:,} captions"
    typer.echo(f"Imported {dataset.name} into {dataset.location}: {totals}")


@app.command()
def show(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="The dataset's folder.")],
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="The config whose image size and caption limits to use.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="The contact sheet. Default: DATASET/contact-sheet.html.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many images the sheet shows; 0 writes none.")] = 48,
    as_json: AsJson = False,
) -> None:
    """Print counts, lengths and duplicates, and write a contact sheet of the images as the model sees them."""
    from memcap_ray.core.config import load_config
    from memcap_ray.core.errors import InputError
    from memcap_ray.core.storage import Location
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.data.summary import contact_sheet, is_contact_sheet, summarise, summary_text
    from memcap_ray.encoders.builtin import CELL, GRID
    from memcap_ray.encoders.config import USUAL_SIZE
    from memcap_ray.recipe import RunConfig

    recipe, opened = load_config(RunConfig, config, overrides or ()), Dataset(dataset)
    sheet = Location(out) if out else opened.location / "contact-sheet.html"
    if not sheet.name.lower().endswith((".html", ".htm")):
        raise InputError(f"the contact sheet is a web page, so --out must end in .html, not {sheet.name!r}")
    if limit and sheet.exists() and not is_contact_sheet(sheet):
        raise InputError(f"{sheet} is not a contact sheet, and memcap will not replace it: name another with --out")
    if limit:
        size = GRID * CELL if recipe.encoder.kind == "builtin" else recipe.encoder.image_size or USUAL_SIZE
        page = contact_sheet(opened, size, limit)
        try:
            sheet.write_text(page)
        except OSError as error:
            raise InputError(f"cannot write {sheet}: {error}. Name another file with --out") from None
    summary = summarise(opened, recipe.model.max_words, recipe.model.max_sentences)
    if as_json:
        print_json({**summary, "contact_sheet": str(sheet) if limit else None})
    else:
        typer.echo(summary_text(summary) + (f"\n\nContact sheet: {sheet}" if limit else ""))


@app.command()
def export(
    dataset: Annotated[str, typer.Argument(help="The dataset's folder.")],
    split: Annotated[str | None, typer.Option(help="Only this split.")] = None,
) -> None:
    """Print a dataset as JSON Lines: id, image, captions, split, and any facts and group."""
    from memcap_ray.data.dataset import Dataset, export_lines

    # As bytes, because JSON Lines is UTF-8 whatever the terminal's locale.
    sys.stdout.buffer.writelines(line.encode() for line in export_lines(Dataset(dataset), split))
    sys.stdout.buffer.flush()
