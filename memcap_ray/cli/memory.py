"""`memcap memory`: building, editing and inspecting a bank."""

import json
import shlex
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memcap_ray.cli.options import (
    AsJson,
    BankFolder,
    BanksModel,
    Encoding,
    ModelFolder,
    NearestImages,
    SplitName,
    chosen_model,
    runtime,
)
from memcap_ray.core.progress import log

if TYPE_CHECKING:
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.tracking import Tracker

app = typer.Typer(help="Build, edit and inspect a memory bank.", no_args_is_help=True)


class Key(StrEnum):
    context = "context"
    image_aware = "image_aware"


Limit = Annotated[int | None, typer.Option(min=1, help="Take at most this many images, chosen by content hash.")]
MovedData = Annotated[list[str] | None, typer.Option(help="Where a dataset is now, if it has moved.")]


@app.command()
def build(
    bank: BankFolder,
    model: ModelFolder,
    data: Annotated[
        str | None,
        typer.Option("--data", metavar="DATASET", help="An imported dataset. Without it, the bank is empty."),
    ] = None,
    split: SplitName = "train",
    shards: Annotated[int, typer.Option(min=1, help="How many shards to spread the images over.")] = 2,
    key: Annotated[Key, typer.Option(help="The paper's key, or one that also holds the image.")] = Key.context,
    exact: Annotated[bool, typer.Option("--exact", help="Build no index: always search exactly.")] = False,
    limit: Limit = None,
    nearest_images: NearestImages = None,
    as_json: AsJson = False,
) -> None:
    """Make a new bank from a dataset's captions or, for a model that follows prompts, an empty one to teach."""
    from memcap_ray.building.banks import build_bank, empty_bank
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.memory.settings import USUAL_KEYS
    from memcap_ray.methods import default_method, settings_of
    from memcap_ray.tracking import Tracker

    if data is None:
        return _show_version(empty_bank(bank, runtime().load(model), shards, exact, nearest_images), as_json)
    dataset, recipe = Dataset(data), USUAL_KEYS[key.value]
    settings = {"model": model, "data": data, "split": split, "shards": shards, "exact": exact, "limit": limit}
    with Tracker.start("memory build", {**settings, "key": recipe.model_dump()}, bank) as tracker:
        tracker.dataset(dataset, "memory")
        loaded = runtime().load(model)
        search = {"nearest_images": nearest_images} if nearest_images else {}
        method = settings_of(default_method(loaded).Settings.METHOD, search)
        built = build_bank(bank, loaded, dataset, split, shards, recipe, method, limit, exact, runtime())
        _track(tracker, built)
    _show_version(built, as_json)


@app.command()
def add(
    bank: BankFolder,
    data: Annotated[str | None, typer.Option("--data", metavar="DATASET", help="An imported dataset's folder.")] = None,
    model: BanksModel = None,
    split: SplitName = "train",
    replace: Annotated[
        bool, typer.Option("--replace", help="Accept other pixels under a known id, and put removed images back.")
    ] = False,
    limit: Limit = None,
    text: Annotated[
        str | None, typer.Option(metavar="FILE", help="Captions with no images, one a line. They can start a bank.")
    ] = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Add a dataset's new images, and replace those whose captions changed. Or add captions that have no image."""
    from memcap_ray.core.errors import InputError
    from memcap_ray.core.manifest import MANIFEST
    from memcap_ray.core.storage import Location
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.data.listings import read_lines
    from memcap_ray.models.config import SCHEME, SIGLIP

    if (data is None) == (text is None):
        raise InputError("say what to add: either --data DATASET or --text FILE")
    examples = Dataset(data) if data is not None else read_lines(str(text), encoding)[:limit]
    from memcap_ray.building.banks import add_dataset, add_texts
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.reader import warn_if_weight_is_zero
    from memcap_ray.tracking import Tracker

    starts_bank = text is not None and not (Location(bank) / MANIFEST).exists()
    model = (model or SCHEME + SIGLIP) if starts_bank else chosen_model(model, bank)
    settings = {"model": model, "data": data or text, "split": split, "replace": replace, "limit": limit}
    with Tracker.start("memory add", settings, bank if starts_bank else Bank(bank).location) as tracker:
        if isinstance(examples, Dataset):
            tracker.dataset(examples, "memory")
            result = add_dataset(bank, model, examples, split, replace, limit, runtime())
        else:
            result = add_texts(bank, model, examples, replace)
        outcomes = {
            outcome: count for outcome, count in asdict(result).items() if outcome not in ("version", "dropped")
        }
        tracker.metrics(outcomes)
        _track(tracker, grown := Bank(bank))
    warn_if_weight_is_zero(grown)
    lines = [
        f"Version {result.version}: "
        + ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
    ]
    if result.added and data:
        lines.append("If these images are of a new kind, run `memcap memory tune` so that the memory has more say.")
    if result.skipped:
        lines.append("The skipped images were removed from this bank earlier; --replace would put them back.")
    _show(asdict(result), lines, as_json)


@app.command()
def remove(
    bank: BankFolder,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Ids of images or corrections.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="Remove every image with this file's bytes.")] = None,
    source: Annotated[str | None, typer.Option(help="Whose ids these are, when two sources share one.")] = None,
    model: Annotated[str | None, typer.Option(help="The bank's model, for the receipt, if it has moved.")] = None,
    as_json: AsJson = False,
) -> None:
    """Hide images from every version at once, and say what is left of them elsewhere."""
    from memcap_ray.core.errors import InputError
    from memcap_ray.core.storage import digest
    from memcap_ray.data.images import read_image_file
    from memcap_ray.memory.bank import edits
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.models.store import Model

    opened, hashes = Bank(bank), [digest(read_image_file(file)) for file in image or ()]
    try:
        loaded = Model.load(chosen_model(model, bank))
        opened.check_model(loaded.fingerprint, loaded.source)
        trained_on = loaded.trained_on
    except InputError:
        if model:
            raise
        log.info("The bank's model is no longer at %s; --model says where it is now", opened.manifest.model)
        trained_on = None
    receipt = edits.remove(bank, ids or (), hashes, source, trained_on)
    unknown = "were not trained by memcap, which cannot know what they saw" if trained_on else "could not be checked"
    weights = {True: "were trained on it", False: "were not trained on it", None: unknown}
    lines = []
    for removed in receipt.images:
        lines += [f"Removed {removed.id} ({removed.source})", f"  The model's weights {weights[removed.trained_on]}."]
        lines += [f"  Outside the bank: {copy}" for copy in removed.copies]
        lines += [f"  The bank still has the same pixels as {twin}" for twin in removed.twins]
    lines.append(
        f"Version {receipt.version}. To erase them, and what memcap wrote of them: memcap memory compact {bank}"
    )
    _show(asdict(receipt), lines, as_json)


@app.command()
def compact(bank: BankFolder, as_json: AsJson = False) -> None:
    """Erase removed images from the bank and from its run's files. This drops every older version."""
    from memcap_ray.pipeline.erasing import erase

    result = erase(bank)
    dropped = f"dropped {result.versions_dropped} older versions, which can no longer be rolled back to"
    outcome = f"{dropped}; freed {result.bytes_freed / 1e6:,.1f} MB" if result.versions_dropped else "already compact"
    lines = [*(f"Erased: {line}" for line in result.erased), *(f"Not erased: {line}" for line in result.out_of_reach)]
    _show(asdict(result), [*lines, f"Version {result.version}: {outcome}"], as_json)


@app.command()
def info(bank: BankFolder, as_json: AsJson = False) -> None:
    """Show what the bank holds, and its settings."""
    import yaml

    from memcap_ray.memory.bank import edits

    summary = edits.info(bank)
    how = "set by hand" if summary["tuning"] == edits.BY_HAND else "tuned; --json has the record"
    if outdated := (summary["tuning"] or {}).get("outdated"):
        how = f"tuned with {outdated}, which memcap has dropped: run `memcap memory tune`"
    brief = {**summary, "tuning": how if summary["tuning"] else "not tuned"}
    _show(
        summary,
        [yaml.safe_dump(brief, sort_keys=False, allow_unicode=True, default_flow_style=None, width=200)],
        as_json,
    )


@app.command("list")
def list_(
    bank: BankFolder,
    corrections: Annotated[bool, typer.Option("--corrections", help="List only the corrections.")] = False,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What a caption, id or file name must hold.")
    ] = None,
    offset: Annotated[int, typer.Option(min=0, help="Skip this many.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="List this many. Default: 50, or all with --json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """List the examples and corrections, the newest first."""
    from memcap_ray.memory.bank.listing import PAGE, matching_rows, records_of
    from memcap_ray.memory.bank.store import Bank

    total, rows = matching_rows(Bank(bank), search, corrections, offset, limit or (None if as_json else PAGE))
    for record in records_of(rows):
        if as_json:
            print(json.dumps(vars(record), ensure_ascii=False))
        else:
            marks = ", exact" if record.exact else ""
            if record.kind == "correction" and record.teaches:
                marks += ", teaches"
            captions = " | ".join(record.captions)
            cells = record.id, record.source + marks, record.name or "-", record.added or "-", captions
            print("\t".join(" ".join(cell.split()) for cell in cells))
    if rows is None:
        log.info(f"The list ends after {total:,} records" if total else "No record matches")
    elif (end := offset + len(rows)) < total:
        log.info("Listed %s to %s of %s; --offset %d goes on", f"{offset + 1:,}", f"{end:,}", f"{total:,}", end)


@app.command("log")
def log_(bank: BankFolder, as_json: AsJson = False) -> None:
    """List the versions that can be rolled back to."""
    from memcap_ray.memory.bank import edits

    versions = edits.log(bank)
    layout = "{version:>5}  {time}  {images:>9,} images  {entries:>11,} entries  {action}"
    _show(versions, [layout.format(**version) for version in versions], as_json)


@app.command()
def rollback(
    bank: BankFolder,
    version: Annotated[int | None, typer.Argument(help="Default: undo the last edit that is still in effect.")] = None,
    as_json: AsJson = False,
) -> None:
    """Publish an earlier version again. Removed images stay removed."""
    from memcap_ray.memory.bank import edits
    from memcap_ray.memory.bank.store import Bank

    rolled = edits.rollback(bank, version)
    if restored := rolled.manifest.restores:
        log.info("The bank is as it was at version %d, before: %s", restored, Bank(bank, restored + 1).manifest.action)
    if rolled.manifest.removed:
        log.info("Removed images stay removed; `memcap memory add --replace` puts them back")
    _show_version(rolled, as_json)


@app.command()
def verify(bank: BankFolder, as_json: AsJson = False) -> None:
    """Check every file's checksum, and the indexes' recall against exact search. Exits with 1 on damage."""
    from memcap_ray.memory.bank import edits

    health = edits.verify(bank)
    recall = "every search is exact" if health.recall is None else f"recall@16 is {health.recall:.2f}"
    _show(
        asdict(health), health.problems or [f"Version {health.version}: {health.files} files intact; {recall}"], as_json
    )
    if health.problems:
        log.info("Restore those files, or run: memcap memory repair %s", shlex.quote(bank))
        raise typer.Exit(1)


@app.command()
def repair(bank: BankFolder, model: BanksModel = None, data: MovedData = None, as_json: AsJson = False) -> None:
    """Restore the newest whole version, make damaged keys again from the images, and say what is gone."""
    from memcap_ray.building.rebuilding import repair_bank
    from memcap_ray.data.dataset import Dataset

    repaired = repair_bank(bank, model, [Dataset(folder) for folder in data or ()], runtime())
    lines = [*(f"Mended: {line}" for line in repaired.mended), *(f"Gone: {line}" for line in repaired.gone)]
    if repaired.gone:
        outcome = "is whole again"
    elif repaired.mended:
        outcome = "is whole again; nothing is gone"
    else:
        outcome = "has no damage"
    _show(asdict(repaired), [*lines, f"Version {repaired.version}: the bank {outcome}"], as_json)


@app.command()
def reshard(
    bank: BankFolder,
    shards: Annotated[int, typer.Option(min=1, help="How many shards to have.")],
    as_json: AsJson = False,
) -> None:
    """Spread the same entries over another number of shards."""
    from memcap_ray.memory.bank import edits

    _show_version(edits.reshard(bank, shards), as_json)


@app.command()
def rebuild(
    bank: BankFolder,
    model: BanksModel = None,
    key: Annotated[Key | None, typer.Option(help="Switch to this key. Default: the bank's.")] = None,
    out: Annotated[str | None, typer.Option(help="Make a new bank here, and leave this one alone.")] = None,
    data: MovedData = None,
    as_json: AsJson = False,
) -> None:
    """Move the bank to a new model or key, keeping corrections and removals."""
    from memcap_ray.building.rebuilding import rebuild_bank
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.settings import USUAL_KEYS
    from memcap_ray.tracking import Tracker

    model = chosen_model(model, bank)
    old, datasets = Bank(bank).manifest.word_index, [Dataset(folder) for folder in data or ()]
    keeps_key = old is not None and key == old.key.kind
    recipe = USUAL_KEYS[key.value] if key and not keeps_key else None
    settings = {"bank": bank, "model": model, "key": key}
    with Tracker.start("memory rebuild", settings, out or bank) as tracker:
        for dataset in datasets:
            tracker.dataset(dataset, "memory")
        rebuilt = rebuild_bank(bank, model, recipe, out, datasets, runtime=runtime())
        _track(tracker, rebuilt)
    if not rebuilt.manifest.tuning:
        log.info("Run `memcap memory tune` to choose its settings, and to measure its confidence")
    _show_version(rebuilt, as_json)


def _track(tracker: "Tracker", bank: "Bank") -> None:
    manifest = bank.manifest
    tracker.metrics(manifest.counts.model_dump())
    tracker.tags(
        {"memory": bank.location, "bank_version": bank.version, "model_fingerprint": manifest.model_fingerprint}
    )


def _show_version(bank: "Bank", as_json: bool) -> None:
    from memcap_ray.memory.bank import edits

    summary = edits.info(bank)
    line = "{location} is at version {version}: {images:,} images and {entries:,} entries in {shards} shards"
    _show(summary, [line.format(**summary)], as_json)


def _show(result: Any, lines: list[str], as_json: bool) -> None:
    typer.echo(json.dumps(result) if as_json else "\n".join(lines).rstrip())
