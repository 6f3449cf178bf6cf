"""A training job: the vocabulary, manifest and data that every worker needs, prepared once before launch."""

import json
from dataclasses import dataclass
from typing import Any

import torch

from memcap_ray.core.errors import InputError
from memcap_ray.core.precision import Precision
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, digest
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.config import EncoderConfig, pinned
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.models.config import ModelConfig
from memcap_ray.models.decoder import Captions, Regions, TrainableDecoder
from memcap_ray.models.folder import Architecture, ModelManifest
from memcap_ray.models.imap.model import Imap
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import SPECIAL_TOKENS, Vocabulary
from memcap_ray.text.words import exceeds, sentences
from memcap_ray.training.config import ScstConfig, TrainConfig
from memcap_ray.training.feed import Feed

# These say where and how training runs, not what it computes, so a job may resume with other values.
_RUNTIME_KEYS = {"workers", "threads", "gpu", "checkpoint_minutes", "max_failures", "init"}
_STANDARDISED_BY = 1000
"""How many training images give the mean and deviation of the whole-image vectors."""


@dataclass(frozen=True)
class TrainingSettings:
    encoder: EncoderConfig
    model: ModelConfig
    train: TrainConfig
    scst: ScstConfig
    decode: DecodeConfig
    seed: int

    def identity(self, dataset: Dataset, init: Model | None) -> dict[str, Any]:
        """Return all that decides the trained weights. A model or checkpoint is reused only if this is equal."""
        sections = {"encoder": self.encoder, "model": self.model, "scst": self.scst, "decode": self.decode}
        return {
            **{name: section.model_dump(mode="json") for name, section in sections.items()},
            "train": self.train.model_dump(mode="json", exclude=_RUNTIME_KEYS) | {"init": init and init.fingerprint},
            "seed": self.seed,
            "data": dataset.manifest.fingerprint,
        }


@dataclass
class TrainingJob:
    folder: Location
    settings: TrainingSettings
    manifest: ModelManifest
    vocabulary: Vocabulary
    training: Feed
    validation: Feed
    init: Location | None
    precision: Precision = "auto"

    @property
    def checkpoints(self) -> Location:
        identity = digest(json.dumps(self.manifest.training["settings"], sort_keys=True))
        return self.folder / "checkpoints" / identity[:12]

    def decoder(self) -> TrainableDecoder:
        """Build the decoder with its initial weights, which are the same in every worker."""
        torch.default_generator.manual_seed(self.settings.seed)  # the CPU's alone, which is where it is built
        decoder = self.manifest.architecture.build(self.vocabulary)
        if isinstance(decoder, Imap) and decoder.whole_image:
            decoder.whole_image.standardise_by(torch.from_numpy(self.training.image_vectors(_STANDARDISED_BY)))
        if self.init:
            weights = decoder.state_dict()
            for name, old in Model.load(self.init).decoder.state_dict().items():
                weights[name][: len(old)] = old  # new words follow the old ones, and keep their random rows
        return decoder

    def trained_on(self) -> set[str]:
        """Return the content hashes of the training images, with those of the `init` model."""
        return set(self.training.hashes.to_pylist()) | (Model.load(self.init).training_hashes() if self.init else set())


def job_examples(dataset: Dataset, config: TrainConfig) -> tuple[list[Example], list[Example]]:
    """Return the captioned training and validation examples."""
    training, validation = (
        [example for example in dataset.sample(split, limit) if example.captions]
        for split, limit in (("train", config.images), ("val", config.validation_images))
    )
    if not training or len(validation) < 2:
        raise InputError(
            f"training needs captioned images in the train split, and at least 2 in val to choose a checkpoint; "
            f"the dataset at {dataset.location} has {len(training)} and {len(validation)}"
        )
    return training, validation


def prepare_job(
    folder: Location,
    settings: TrainingSettings,
    dataset: Dataset,
    store: FeatureStore,
    init: Model | None,
    training: list[Example],
    validation: list[Example],
) -> TrainingJob:
    """Build the vocabulary and the manifest, and check that the model can read the features."""
    captions = [caption for example in training for caption in example.captions]
    known = init and init.vocabulary
    assert known is None or isinstance(known, Vocabulary)
    if known and not settings.train.epochs:
        vocabulary = known  # SCST alone could not learn a new word
    else:
        phrases = store.phrases({example.hash for example in training}) if settings.model.reads_phrases else ()
        vocabulary = Vocabulary.build(captions, settings.model.min_count, phrases)
        vocabulary = known.extended(vocabulary) if known else vocabulary
    if len(vocabulary) == len(SPECIAL_TOKENS):
        raise InputError(
            f"no word occurs {settings.model.min_count} times in the training split: lower model.min_count"
        )

    first = store.read([training[0].hash])
    widths = {"region_width": first[0].vectors_MD.shape[1], "image_width": len(first[0].image_G)}
    manifest = ModelManifest(
        architecture=Architecture(model=settings.model, **widths),
        encoder=pinned(settings.encoder),
        encoder_fingerprint=store.fingerprint,
        decode=settings.decode.model_dump(),
        training={"settings": settings.identity(dataset, init), "dataset": str(dataset.location)},
    )
    feeds = Feed(store, training), Feed(store, validation)
    job = TrainingJob(folder, settings, manifest, vocabulary, *feeds, init.location if init else None)

    # A model that cannot read these features says so here, and not in a worker a minute later.
    decoder = job.decoder()
    decoder.loss(Regions.collate(first, vocabulary), Captions.collate([[vocabulary.encode(captions[0], 1, 1)]]))
    parameters = sum(parameter.numel() for parameter in decoder.parameters())
    cut = sum(exceeds(sentences(text), settings.model.max_sentences, settings.model.max_words) for text in captions)
    log.info(
        "%d images, %d captions (%d cut to model.max_words or max_sentences), %d words, %.3gM parameters",
        *(len(training), len(captions), cut, len(vocabulary), parameters / 1e6),
    )
    return job
