"""`run auto`: from a table of examples to the captioner that does best on them, chosen by measuring.

The methods that need no more than the images' vectors race first. A model that must be trained or downloaded then
challenges their winner, in a folder of its own, and takes the run's place only if it wins.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memcap_ray.building.extraction import extract
from memcap_ray.building.rebuilding import rebuild_bank
from memcap_ray.core.batches import batched
from memcap_ray.core.config import load_config, shipped_configs, validate
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset, Example, hashed_split
from memcap_ray.evaluation.race import Entrant
from memcap_ray.evaluation.scoring import caption_split
from memcap_ray.evaluation.tuning import describe
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import Fact, MethodSettings
from memcap_ray.methods import default_method, merged, method_named, settings_of
from memcap_ray.methods.mixture import Mixing
from memcap_ray.methods.prompted import Prompting
from memcap_ray.metrics.cider import bounded, cider
from memcap_ray.models.connection import Access
from memcap_ray.models.folder import ModelManifest, copy_model
from memcap_ray.models.store import Model, has_text_tower
from memcap_ray.pipeline import fact_finding, variants
from memcap_ray.pipeline.memory import (
    all_entrants,
    log_result,
    remember,
    run_race,
    stored_settings,
    tune_bank,
    tuning_split,
    wants_tuning,
)
from memcap_ray.pipeline.pretrained import pretrained_stage
from memcap_ray.pipeline.sizing import fitted, token_limit
from memcap_ray.pipeline.splits import split_of
from memcap_ray.pipeline.training import stored_model, train_stage
from memcap_ray.recipe import RunConfig
from memcap_ray.runtime import Runtime
from memcap_ray.text.words import are_paragraphs, plain_words
from memcap_ray.tracking import Tracker
from memcap_ray.training.loop import MODEL

CHALLENGER = "challenger"
HOLD_OUT_FROM = 300
"""With fewer examples, a tenth of them is too few to score on, and too many to spare."""
TRAIN_FROM = 1000
PRETRAINED_UP_TO = 2000
"""A pretrained captioner takes too long to read more examples than this, unless it is asked for."""
HEAT_IMAGES, HEAT_SHARE = 12, 0.6
"""With no memory, on this many images, a pretrained captioner must reach this share of the leader's score to go on."""
SCORED_IMAGES = 2000
_RECIPES = {"lstm": "captioner", "imap": "imap"}
"""The shipped config by which each kind of model is trained."""
_MODELS = ("ngram", "pretrained", *_RECIPES)
_TITLES = {"pretrained": "a pretrained captioner", "lstm": "a trained LSTM", "imap": "a trained IMAP"}
_SAMPLE = 300
_ENGLISH = frozenset(["a", "an", "the", "of", "on", "with", "is", "are", "and", "to"])


def is_split_by_hash(dataset: Dataset) -> bool:
    """Return whether memcap itself dealt the examples into splits, since their source named none."""
    split_of_file: dict[str, str] = {}
    for example in dataset.examples():
        own = hashed_split(example.group or example.id)
        if example.split not in (own, split_of_file.setdefault(example.hash, own)):  # a copy follows its first
            return False
    return True


def keep_few_together(dataset: Dataset) -> Dataset:
    """Unless its source gave it splits, put a small dataset wholly into the training split."""
    if dataset.count() >= HOLD_OUT_FROM or not is_split_by_hash(dataset):
        return dataset
    log.info("But %d examples are too few to hold any back: each is left out in turn instead", dataset.count())
    examples = [replace(example, split="train") for example in dataset.examples()]
    return Dataset.write(dataset.location, dataset.name, examples, dataset.manifest.pixels)


def first_config(config: RunConfig, dataset: Dataset, out: Location, has_gpu: bool = False) -> RunConfig:
    """Return the config of the model that the run starts with: the one asked for, the stored one, or SigLIP alone."""
    stored = stored_model(config, out)
    if config.method not in (None, *_MODELS):
        method_named(config.method or "")
    if config.model.pretrained.is_remote:
        Access.from_environment()  # a missing address is refused before any image is read
    if config.method == Prompting.METHOD:
        kind = "pretrained"
    elif config.method:
        kind = config.method if config.method in _MODELS else "ngram"
    elif stored and stored.architecture.model.kind in _MODELS:
        kind = stored.architecture.model.kind
    else:
        kind = "ngram" if has_text_tower(config.encoder) or not _can_train(config, dataset) else _trained_kind(dataset)
    return _configured(config, kind, dataset, stored, has_gpu)


def _count(config: RunConfig, dataset: Dataset) -> int:
    return min(config.memory.images or dataset.count("train"), dataset.count("train"))


def _can_train(config: RunConfig, dataset: Dataset) -> bool:
    return _count(config, dataset) >= TRAIN_FROM and "val" in dataset.manifest.splits


def _trained_kind(dataset: Dataset) -> str:
    return "imap" if are_paragraphs(_sample_captions(dataset)) else "lstm"


def _sample_captions(dataset: Dataset) -> list[str]:
    return [text for example in dataset.sample("train", _SAMPLE) for text in example.captions]


def _configured(
    config: RunConfig, kind: str, dataset: Dataset, stored: ModelManifest | None = None, has_gpu: bool = False
) -> RunConfig:
    """Give the config this kind of model, and settings that suit it where the user has set none."""
    is_prompted = kind == "pretrained" and (config.method == Prompting.METHOD or config.model.pretrained.is_remote)
    suited: dict[str, Any] = {
        "model": {"fallback": kind == "pretrained"},  # the others know only the examples' words
        "decode": {"beam": 1, "max_tokens": token_limit(_sample_captions(dataset))},
        "evaluate": {"images": 100 if kind == "pretrained" else SCORED_IMAGES},
        "memory": {"mixing": {} if kind == "ngram" or is_prompted else {"nearest_images": 64}},
    }
    if kind in _RECIPES:
        recipe = load_config(RunConfig, str(shipped_configs()[_RECIPES[kind]]))
        suited = merged(suited, recipe.model_dump(exclude_unset=True, include={"model", "train", "decode", "memory"}))
    if kind == "pretrained":
        tune: dict[str, Any] = {"images": 64, "weights": [0.2, 0.4, 0.7], "temperatures": [], "ks": []}
        suited["memory"]["tune"] = tune | {"consensus": [{"beams": 5, "likelihood": 0.1}]}
    fields = merged(suited, config.model_dump(exclude_unset=True))
    fields["model"]["kind"] = kind
    configured = validate(RunConfig, fields)
    return fitted(configured, dataset, has_gpu, stored) if kind in _RECIPES else configured


@dataclass
class Auto:
    asked: RunConfig
    """As the user gave it."""
    config: RunConfig
    """For the run's model as it now is."""
    out: Location
    dataset: Dataset
    tracker: Tracker
    runtime: Runtime

    def captioner(self) -> tuple[Model, Bank]:
        """Make the run's model and bank, or bring them up to date with the table."""
        has_new_captioner = self._names_new_captioner()
        model = None if self.config.model.is_trained else self._model(self.config, self.out)
        split = "all" if self._remembers_held_back() else "train"
        facts = self._read_table(model)
        model = model or self._model(self.config, self.out)

        config, where = self.config.memory, self.out / "memory"
        start = self._start(self.config, model)
        was_interrupted = (self.out / CHALLENGER).exists()  # perhaps between taking a challenger's model and its bank
        overwrite = self.config.overwrite or was_interrupted
        bank = remember(config, start, model, self.dataset, split, where, overwrite, self.runtime, facts)
        is_other_method = self.asked.method and bank.manifest.method != start.METHOD
        if not config.tune.enabled:
            bank = bank if stored_settings(bank) == start else set_method(bank, start)
        elif wants_tuning(bank, model) or is_other_method or has_new_captioner or overwrite:
            entrants = [Entrant(start)] if self.asked.method else all_entrants(model, bank, start)
            if challengers := [] if self.asked.method or model.speaks else self._challengers():
                (self.out / CHALLENGER / "started").write_bytes(b"")
            bank = tune_bank(where, model, [self.dataset], "val", config.tune, self.tracker, self.runtime, entrants)
            for kind in challengers:
                if not model.speaks:
                    model, bank = self._challenge(kind, model, bank)
        else:
            log.info("The bank at %s is already tuned: %s", where, describe(stored_settings(bank)))
        (self.out / CHALLENGER).delete()
        self.tracker.tags({"memory": where, "bank_version": bank.version, "model": model.source})
        self.tracker.tags({"model_fingerprint": model.fingerprint})
        return model, bank

    @property
    def _names_captioner(self) -> bool:
        return "name" in self.asked.model.pretrained.model_fields_set

    def _names_new_captioner(self) -> bool:
        """Return whether the user names a captioner that was not in this run's last race."""
        if not self._names_captioner or self.config.overwrite or not (self.out / MODEL / MANIFEST).exists():
            return False
        stored = ModelManifest.read(self.out / MODEL).architecture.model
        return stored.kind == "ngram" and stored.pretrained != self.asked.model.pretrained

    def _remembers_held_back(self) -> bool:
        """The rows that memcap itself holds back are remembered too. They are hidden only while they are scored."""
        return not (self.config.data.split or self.config.memory.images) and is_split_by_hash(self.dataset)

    def _model(self, config: RunConfig, out: Location) -> Model:
        if config.model.is_trained:
            return train_stage(config, self.dataset, out, self.tracker, self.runtime, follows_table=True)
        return pretrained_stage(config, self.dataset, out, self.tracker, self.runtime)

    def _start(self, config: RunConfig, model: Model) -> MethodSettings:
        name = self.asked.method if self.asked.method not in (None, *_MODELS) else None
        return settings_of(name or default_method(model).Settings.METHOD, config.memory.mixing)

    def _read_table(self, model: Model | None) -> list[Fact]:
        """Group the variants among the run's own examples, and return the facts that the captions use."""
        encoder = model.manifest.encoder if model else self.config.encoder
        fingerprint = model.manifest.encoder_fingerprint if model else None

        def vectors(examples: list[Example]) -> np.ndarray:
            store = extract(self.dataset, encoder, fingerprint, examples, self.runtime)
            return np.stack([image.image_G for batch in batched(examples, 512) for image in store.of_examples(batch)])

        is_own = not (self.config.data.dataset or self.config.memory.images)
        if is_own and self.dataset.count() <= variants.MOST_COMPARED:
            by_hash, examples = is_split_by_hash(self.dataset), list(self.dataset.examples())
            grouped = variants.grouped(examples, vectors(examples))
            if joined := sum(new.group != old.group for new, old in zip(grouped, examples, strict=True)):
                log.info("%d examples are variants or near-duplicates of others, and are scored as one item", joined)
                if by_hash:
                    grouped = [replace(example, split=hashed_split(example.group or example.id)) for example in grouped]
                self.dataset = Dataset.write(
                    self.dataset.location, self.dataset.name, grouped, self.dataset.manifest.pixels
                )
        limit = min(fact_finding.SAMPLE, _count(self.config, self.dataset))
        sample = [example for example in self.dataset.sample("train", limit) if example.captions]
        if self.config.data.facts is not None:
            sample = [
                replace(example, facts=fact_finding.named(example.facts, self.config.data.facts)) for example in sample
            ]
        if not any(example.facts for example in sample):
            return []
        return fact_finding.find_facts(sample, vectors(sample), are_named=self.config.data.facts is not None)

    def _challengers(self) -> list[str]:
        words = plain_words(" ".join(_sample_captions(self.dataset)))
        is_english_prose = 8 * sum(word in _ENGLISH for word in words) >= len(words)
        suits_default = is_english_prose and _count(self.config, self.dataset) <= PRETRAINED_UP_TO
        kinds = ["pretrained"] if self._names_captioner or suits_default else []
        return [*kinds, _trained_kind(self.dataset)] if _can_train(self.config, self.dataset) else kinds

    def _challenge(self, kind: str, model: Model, bank: Bank) -> tuple[Model, Bank]:
        """Race another model against the bank's method. Return the model and bank that the run then has."""
        folder = self.out / CHALLENGER / kind
        config = _configured(self.asked, kind, self.dataset, has_gpu=self.runtime.has_gpu())
        config = config.model_copy(update={"overwrite": True})
        log.info("Trying %s against it", _TITLES[kind])
        try:
            challenger = self._model(config, folder)
            challenger.load_parts()
        except MemcapError as error:
            if kind != "pretrained" or config.model.pretrained.is_remote:
                raise
            log.warning("Warning: the pretrained captioner stays out of the race, as it cannot be loaded: %s", error)
            return model, bank
        if not (starts := self._starts(challenger, model, bank)):
            return model, bank

        datasets = [self.dataset]
        (folder / "memory").delete()
        trial_bank = rebuild_bank(
            bank.location, challenger, config.memory.key, folder / "memory", datasets, starts[0], self.runtime
        )
        entrants = [Entrant(stored_settings(bank), is_tuned=True), *map(Entrant, starts)]
        result = run_race(trial_bank, challenger, datasets, "val", config.memory.tune, self.runtime, entrants)
        if {result.settings.METHOD, *result.settings.pooled}.isdisjoint(start.METHOD for start in starts):
            log.info("It lost, so the run keeps %s", describe(stored_settings(bank)))
            return model, bank

        log_result(result, self.tracker)
        result.record["earlier_race"] = (bank.manifest.tuning or {}).get("race")
        copy_model(folder / MODEL, self.out / MODEL)
        self.config, winner = config, self.runtime.load(self.out / MODEL)
        bank = rebuild_bank(bank.location, winner, config.memory.key, None, datasets, result.settings, self.runtime)
        return winner, set_method(bank, result.settings, result.record, result.calibration)

    def _starts(self, challenger: Model, model: Model, bank: Bank) -> list[MethodSettings]:
        """Return the methods with which a challenger races.

        The default captioner is too small to follow examples in a prompt, so only one that the user names tries it.
        """
        word_memory = Mixing(nearest_images=64)
        if challenger.is_trained:
            return [word_memory]
        can_read_examples = challenger.has_decoder and _count(self.config, self.dataset) <= PRETRAINED_UP_TO
        starts: list[MethodSettings] = []
        if can_read_examples and self._passes_heat(challenger, model, bank):
            starts.append(word_memory)
        return [*starts, Prompting()] if challenger.chat and self._names_captioner else starts

    def _passes_heat(self, challenger: Model, model: Model, bank: Bank) -> bool:
        """Score the challenger on a few images, before it reads every example.

        The leader's score is that of its race. On so few images it would add as much noise again.
        """
        held_back = tuning_split(model, self.dataset, "val", bank, self.config.memory.tune.images, self.runtime)
        heat = split_of(challenger, self.dataset, "val", held_back.examples[:HEAT_IMAGES], self.runtime)
        captions = caption_split(challenger, heat.without_facts(), None)
        unscored = [""] * (len(held_back.examples) - len(captions))  # their references tell CIDEr which words are rare
        newcomer = bounded(cider([*captions, *unscored], held_back.references)[: len(captions)]).mean()
        leader = next(trial["score"] for trial in (bank.manifest.tuning or {})["race"] if trial["won"])
        passes = newcomer >= HEAT_SHARE * leader
        outcome = "goes on to read the examples" if passes else "is given no word memory"
        log.info("On %d images it scores %.1f alone, against %.1f, and %s", len(captions), newcomer, leader, outcome)
        return passes
