"""Deriving a bank's entries again: all of them in a rebuild, and the damaged ones in a repair."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache

from memcap_ray.building.encoding import (
    encode_all,
    fill_bank,
    live_batches,
    own_calibration,
)
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank import commits
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.outputs import OutputNote, note_output
from memcap_ray.memory.bank.removing import Ledger
from memcap_ray.memory.bank.repair import Repaired, repair, restore_manifest
from memcap_ray.memory.bank.segments import (
    Entries,
    read_upload,
    write_upload,
)
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Transaction, editing
from memcap_ray.memory.entries import encode_entries, transform_of
from memcap_ray.memory.reader import model_of, shares_image_encoder
from memcap_ray.memory.settings import KeyRecipe, MethodSettings
from memcap_ray.memory.sources import features_of_records
from memcap_ray.methods import default_method, method_named, settings_of
from memcap_ray.models.store import Model
from memcap_ray.runtime import Runtime


def rebuild_bank(
    where: Where,
    model: Where | Model,
    recipe: KeyRecipe | None = None,
    out: Where | None = None,
    datasets: Sequence[Dataset] = (),
    settings: MethodSettings | None = None,
    runtime: Runtime | None = None,
) -> Bank:
    """Derive everything again from the live images, as the bank's next version or as a new bank at `out`.

    `datasets` are searched for the images before those that the bank remembers, which may have moved. `settings`
    choose the method: by default the bank's or, for another model, that model's.
    """
    source, location, runtime = Bank(where), Location(out or where), runtime or Runtime()
    in_place, loaded = location == source.location, runtime.load(model)
    if not in_place:
        commits.check_vacant(location)
    with ExitStack() as stack:
        stack.enter_context(runtime.joined(location, loaded.source, source.location))
        folder = stack.enter_context(commits.staging(location))
        if in_place:
            # Other writers wait throughout: keys that they made meanwhile would be the old model's.
            source, txn = stack.enter_context(editing(location))
        else:
            stack.enter_context(commits.writing(location, new=True))
            txn = Transaction(location, source.manifest.model_copy(update={"version": 0, "oldest": 1, "removed": {}}))
            Ledger.read(source).write(txn)
            txn.manifest.erased_up_to = txn.manifest.ledger
        old = source.manifest
        if not old.counts.images:
            raise InputError(f"the bank at {source.location} has no images to rebuild from")
        same_model = loaded.fingerprint == old.model_fingerprint
        same_vectors = shares_image_encoder(loaded, source)
        name = old.method if same_model else default_method(loaded).Settings.METHOD
        settings = settings or settings_of(name, old.settings.get(name, {}))
        old_recipe = old.word_index.key if old.word_index else None
        recipe = recipe or old_recipe or KeyRecipe()

        needs_features = method_named(settings.METHOD).READS_WORD_INDEX or not same_vectors or _has_old_records(source)
        sample, batches = live_batches(source, loaded, datasets if needs_features else None, runtime)
        encoding, parts = encode_all(
            loaded, settings, recipe, sample, batches, source, folder, runtime, datasets, old.omits_unsure
        )
        fill_bank(txn, encoding, parts, runtime)
        for image in () if in_place else source.images():
            if image.upload:
                write_upload(location, read_upload(source.location, image.upload))

        txn.manifest.use(settings)
        same_keys = not encoding.transform or recipe == old_recipe
        tuning_still_holds = same_model and same_keys and old.method == settings.METHOD
        if not tuning_still_holds:
            txn.manifest.tuning = None
            if old.calibration and same_vectors:
                txn.manifest.calibration = old.calibration.for_another_method()
            elif old.calibration or method_named(settings.METHOD).needs_examples(settings):
                txn.manifest.calibration = own_calibration(parts)
        rebuilt = txn.publish("rebuild")
    if not in_place:
        note_output(source.location, OutputNote("copy", str(location)))
    return rebuilt


def _has_old_records(bank: Bank) -> bool:
    """Return whether any record has no time of adding. The release that wrote such records misread some images."""
    return any(bank.live(record).images(["added"])["added"].null_count for record in bank.manifest.segments)


def repair_bank(
    where: Where, model: str | None = None, datasets: Sequence[Dataset] = (), runtime: Runtime | None = None
) -> Repaired:
    """Repair a bank. The model, by default the bank's own, is loaded only if entries must be made again."""
    location, chosen_runtime = Location(where), runtime or Runtime()
    report, bank = restore_manifest(location), Bank(location)

    @cache
    def loaded() -> Model:
        own = chosen_runtime.load(model or model_of(bank))
        bank.check_model(own.fingerprint, own.source)
        return own

    def encode(bank: Bank, images: list[BankImage]) -> Iterator[Entries]:
        own = loaded()
        for batch in batched(images, 256):
            features = {}
            try:
                features = dict(enumerate(features_of_records(own, bank, batch, datasets)))
            except InputError:  # an image is lost, so each is tried by itself
                for row, image in enumerate(batch):
                    with suppress(InputError):
                        [features[row]] = features_of_records(own, bank, [image], datasets)
            if features:
                records = [
                    replace(batch[row], vector=image.image_G, sketch=image.sketch) for row, image in features.items()
                ]
                yield encode_entries(own, bank.manifest, transform_of(bank), records, list(features.values()))

    try:
        if bank.manifest.word_index:
            bank.transform_bytes()
    except Damaged as error:
        report.version = rebuild_bank(location, loaded(), datasets=datasets, runtime=runtime).version
        report.mended.append(f"{error.args[0]}: fitted the key transform and made every key again")
    return repair(location, encode, report)
