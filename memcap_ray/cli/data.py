"""`memcap data`: annotations into a dataset, and back out."""

import sys
from typing import Annotated

import typer

app = typer.Typer(help="Import and export datasets.", no_args_is_help=True)


@app.command("import")
def import_(
    source: Annotated[list[str], typer.Argument(help="Annotation files, or a folder that holds them.")],
    out: Annotated[str, typer.Option(help="The dataset's folder. A dataset already there is replaced.")],
    images: Annotated[str | None, typer.Option(help="The images' folder. Default: beside the source.")] = None,
    format: Annotated[
        str | None, typer.Option(help="flickr8k, karpathy, coco, stanford or jsonl. Default: recognised.")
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
) -> None:
    """Make a dataset from captions and images."""
    from memcap_ray.data.importer import import_dataset
    from memcap_ray.data.splits import SPLITS

    dataset = import_dataset(
        source, out, images, format, name, split=split, no_images=no_images, max_bad_images=max_bad_images
    )
    counts = ", ".join(f"{dataset.manifest.splits.get(part, 0):,} {part}" for part in SPLITS)
    totals = f"{dataset.count():,} images ({counts}) and {dataset.manifest.captions:,} captions"
    typer.echo(f"Imported {dataset.name} into {dataset.location}: {totals}")


@app.command()
def export(
    dataset: Annotated[str, typer.Argument(help="The dataset's folder.")],
    split: Annotated[str | None, typer.Option(help="Only this split.")] = None,
) -> None:
    """Print a dataset as JSON Lines: id, image, captions, split."""
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.data.json_lines import export_lines

    # As bytes, because JSON Lines is UTF-8 whatever the terminal's locale.
    sys.stdout.buffer.writelines(line.encode() for line in export_lines(Dataset(dataset), split))
    sys.stdout.buffer.flush()
