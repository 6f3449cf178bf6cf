"""The memory commands that change captions: `tune`, `set`, `correct` and `grow`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from memcap_ray.cli.options import (
    AsJson,
    BankFolder,
    BanksModel,
    Encoding,
    FactOption,
    ImageColumn,
    NearestImages,
    Sheet,
    SplitName,
    TableImages,
    chosen_model,
    column,
    facts_of,
    given,
    print_json,
    runtime,
)
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log


def tune(
    bank: BankFolder,
    data: Annotated[list[str], typer.Option(metavar="DATASET", help="Repeat it for a bank of several domains.")],
    model: BanksModel = None,
    split: SplitName = "val",
    limit: Annotated[int | None, typer.Option(min=2, help="At most this many images of each dataset (1000).")] = None,
    vote: Annotated[bool, typer.Option(help="Try letting similar images vote. The paper does not.")] = True,
    as_json: AsJson = False,
) -> None:
    """Choose the settings that caption held-back images best, calibrate the confidence, and store both."""
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.evaluation.tuning import describe
    from memcap_ray.memory.settings import TuneConfig
    from memcap_ray.pipeline.memory import stored_settings, tune_bank
    from memcap_ray.tracking import Tracker

    config = TuneConfig(consensus=None if vote else (), **given(images=limit))
    datasets, loaded = [Dataset(folder) for folder in data], runtime().load(chosen_model(model, bank))
    with Tracker.start("memory tune", config.model_dump(mode="json"), bank) as tracker:
        for dataset in datasets:
            tracker.dataset(dataset, "tuning")
        tuned = tune_bank(bank, loaded, datasets, split, config, tracker, runtime())
        manifest = tuned.manifest
        tracker.tags({"memory": bank, "model": loaded.source, "bank_version": manifest.version})
    record = manifest.tuning or {}
    if as_json:
        key = {"key": manifest.word_index.key.model_dump()} if manifest.word_index else {}
        print_json(
            {**manifest.method_settings, **key, "method": manifest.method, "bank_version": manifest.version, **record}
        )
    else:
        print(f"Version {manifest.version}: {describe(stored_settings(tuned))}")
        alone = "" if record["CIDEr_no_memory"] is None else f"; with no memory, {record['CIDEr_no_memory']:.1f}"
        [ciders] = (finisher["by_dataset"] for finisher in record["race"] if finisher["won"])
        parts = f" (the geometric mean of {' and '.join(f'{cider:.1f}' for cider in ciders)})" if ciders[1:] else ""
        print(f"{'Leave-one-out' if record['left_out'] else split} CIDEr {record['CIDEr']:.1f}{parts}{alone}")


def set_(
    bank: BankFolder,
    weight: Annotated[float | None, typer.Option(help="The memory's share, from 0 to 1, in Fei's method.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Lower gives the nearest neighbours more say.")] = None,
    k: Annotated[int | None, typer.Option("--k", help="How many neighbours.")] = None,
    nearest_images: NearestImages = None,
    method: Annotated[
        str | None,
        typer.Option(help="Switch to this method: mixture, prompted, ngram, sentences, copying or constant."),
    ] = None,
    history: Annotated[
        int | None, typer.Option(min=0, help="How many versions to keep; 0 keeps all. Older ones are dropped now.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set the method and its settings by hand, or how many versions are kept."""
    from memcap_ray.evaluation.tuning import describe
    from memcap_ray.memory.bank.edits import change_settings, set_history
    from memcap_ray.memory.bank.manifest import BankManifest
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.reader import model_of
    from memcap_ray.memory.settings import MethodSettings
    from memcap_ray.methods import method_named, settings_of

    changes = given(weight=weight, temperature=temperature, k=k)
    if nearest_images is not None:
        changes["nearest_images"] = nearest_images or None
    if not (changes or method) and history is None:
        raise InputError("say what to set: --method, --weight, --temperature, --k, --nearest-images or --history")
    if method and (lack := method_named(method).why_not(runtime().load(model_of(Bank(bank))))):
        raise InputError(f"the method {method} cannot run on this bank's model: {lack}")

    def changed(newest: BankManifest) -> MethodSettings:
        name = method or newest.method
        if unknown := changes.keys() - method_named(name).Settings.model_fields.keys():
            raise InputError(f"the method {name} has no {' or '.join(sorted(unknown))}")
        return settings_of(name, newest.settings.get(name, {}) | changes)

    if changes or method:
        manifest = change_settings(bank, changed).manifest
    if history is not None:
        before, manifest = Bank(bank).head.kept, set_history(bank, history).manifest
        if dropped := set(before) - set(manifest.kept):
            log.info("Dropped the versions up to %d, which can no longer be rolled back to", max(dropped))
    if as_json:
        details = {"method": manifest.method, "history": manifest.history or 0, "bank_version": manifest.version}
        print_json(manifest.method_settings | details)
    else:
        described = describe(settings_of(manifest.method, manifest.method_settings))
        print(f"Version {manifest.version}: {described}; keeps {manifest.history or 'all'} versions")


def correct(
    bank: BankFolder,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="The image that was captioned wrongly.")] = None,
    caption: Annotated[str | None, typer.Option(metavar="TEXT", help="What it should say.")] = None,
    model: BanksModel = None,
    id: Annotated[str | None, typer.Option("--id", help="By default, from the file's content hash.")] = None,
    teach: Annotated[
        bool | None, typer.Option(help="Let similar images learn from it too. Default: as before, or else not.")
    ] = None,
    exact: Annotated[
        bool | None, typer.Option(help="For exactly these pixels, and for no copy. Default: as before, or else not.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Apply a table's rows even for images that were removed from the bank.")
    ] = False,
    table: Annotated[
        str | None, typer.Option(metavar="FILE", help="Images and their captions, to apply as one version.")
    ] = None,
    images: TableImages = None,
    image_column: ImageColumn = None,
    caption_column: Annotated[str | None, column("Its column of captions, if it has an unusual name.")] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    fact: FactOption = None,
    as_json: AsJson = False,
) -> None:
    """Give an image, and its resized or recompressed copies, exactly this caption. No other caption changes."""
    layout = given(image_column=image_column, caption_column=caption_column, sheet=sheet, encoding=encoding)
    if table is not None and given(image=image, caption=caption, id=id, fact=fact):
        raise InputError("--table takes the place of --image, --caption, --id and --fact")
    if table is not None:
        return _correct_table(
            bank, model, table, images, layout, {"teach": teach, "exact": exact, "replace": replace}, as_json
        )
    if image is None or caption is None:
        raise InputError("say what to correct: either --image FILE and --caption TEXT, or --table FILE")
    if layout or images:
        raise InputError("--images, --encoding, --sheet and the column options are for a table: add --table")
    from memcap_ray.captioner import Captioner

    facts = facts_of(fact, bank)
    captioner = Captioner.load(chosen_model(model, bank), bank)
    correction = captioner.correct(image, caption, id, teach=teach, exact=exact, facts=facts)
    _warn_of_copies(image, correction.lookalikes, correction.overlaps)
    if as_json:
        print_json(asdict(correction))
    else:
        print(f"Before: {correction.before}\nAfter:  {correction.after}\nId:     {correction.id}")


def _correct_table(
    bank: str,
    model: str | None,
    table: str,
    images: str | None,
    layout: dict[str, Any],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    from memcap_ray.bulk.fixes import read_fixes
    from memcap_ray.captioner import Captioner
    from memcap_ray.data.config import ImportOptions
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.facts import known_facts

    source, manifest = chosen_model(model, bank), Bank(bank).manifest
    fixes = read_fixes(table, images, ImportOptions(**layout, **manifest.pixel_rule.model_dump()))
    facts = [known_facts(row, manifest.facts) for row in fixes.facts]
    result = Captioner.load(source, bank).correct_many(fixes.images, fixes.captions, **options, facts=facts)
    for file, lookalikes, overlaps in zip(fixes.images, result.lookalikes, result.overlaps, strict=True):
        _warn_of_copies(file, lookalikes, overlaps)
    for place in result.skipped:
        log.warning("Skipped %s, which was removed from the bank; --replace would put it back", fixes.images[place])
    if as_json:
        print_json({**asdict(result), "images": fixes.images, "unedited": fixes.unedited})
    else:
        left = f", {fixes.unedited:,} left out as not edited" if fixes.unedited else ""
        skipped = f", {len(result.skipped):,} skipped as removed earlier" if result.skipped else ""
        print(f"Version {result.bank_version}: {len(result.ids) - len(result.skipped):,} corrected{left}{skipped}")


def _warn_of_copies(image: str, lookalikes: list[str], overlaps: str | None) -> None:
    if lookalikes:
        log.info("These examples are copies of %s, and get its caption too: %s", image, ", ".join(lookalikes))
    if overlaps:
        log.info("%s is a copy of the image corrected as %s, which keeps its own caption", image, overlaps)


def grow(
    bank: BankFolder,
    data: Annotated[
        str, typer.Option(metavar="SOURCE", help="An imported dataset, or a file or folder that `data import` reads.")
    ],
    images: TableImages = None,
    model: BanksModel = None,
    split: Annotated[
        str | None, typer.Option(help="train, val, test or all. Default: train, or all of a source that names none.")
    ] = None,
    score_data: Annotated[
        str | None,
        typer.Option(metavar="DATASET", help="What to score. Default: --data if it is a dataset, or else the run's."),
    ] = None,
    score_split: Annotated[str, typer.Option(help="The split to score.")] = "val",
    tune: Annotated[bool, typer.Option("--tune", help="Tune before and after, on the scored dataset's val.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add examples, and log the scores and the weights' checksum, before and after, to MLflow."""
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.reader import warn_if_weight_is_zero
    from memcap_ray.pipeline.growing import grow_bank, plan_growth
    from memcap_ray.pipeline.splits import open_split
    from memcap_ray.tracking import Tracker

    loaded = runtime().load(chosen_model(model, bank))
    dataset, split, scored_dataset = plan_growth(Bank(bank), data, images, split, score_data)
    scored = open_split(loaded, scored_dataset, score_split, runtime=runtime())
    settings = {"data": str(dataset.location), "split": split, "score_split": score_split, "tune": tune}
    with Tracker.start("memory grow", settings, bank) as tracker:
        tracker.dataset(dataset, "memory")
        if scored_dataset is not dataset:
            tracker.dataset(scored_dataset, "evaluation")
        result = grow_bank(bank, loaded, dataset, split, scored, tune, tracker, runtime())
    warn_if_weight_is_zero(Bank(bank))
    if as_json:
        print_json(result)
        return
    print(
        ", ".join(
            f"{count} {outcome}" for outcome, count in result["added"].items() if outcome not in ("version", "dropped")
        )
    )
    for when in ("before", "after"):
        scores = result[when]
        alone = f" ({scores['no_memory']['CIDEr']:.1f} with no memory)" if "no_memory" in scores else ""
        print(f"{when.capitalize():6} CIDEr {scores['CIDEr']:.1f}{alone}, weights {scores['weights_checksum']}")
        print(f"{'':6} {scores['settings']}")
    gain, (low, high) = result["gain"]["CIDEr"], result["gain"]["interval"]
    print(
        f"{result['changed']} of the {result['after']['images']} captions changed: "
        f"{gain:+z.1f} CIDEr (95% interval {low:+z.1f} to {high:+z.1f})"
    )
