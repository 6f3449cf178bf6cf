"""The product's own stages, run in this process, for tests whose subject is not Ray."""

import io

from PIL import Image, ImageChops

from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location

TINY = [
    "encoder.kind=builtin",
    "model.min_count=1",
    "model.lstm={embedding: 16, hidden: 48, attention: 16, dropout: 0, feature_dropout: 0}",
    "model.imap={embedding_width: 16, hidden_width: 32, topic_width: 16, slot_width: 16, attention_width: 16}",
    "model.transformer={width: 32, layers: 2, heads: 2, feed_forward: 32, dropout: 0, feature_dropout: 0}",
    "model.imap.dropout=0",
    "model.imap.max_attention_steps=2",
    "train={epochs: 2, batch_images: 8, learning_rate: 0.02, label_smoothing: 0}",
    "decode.max_tokens=32",
    "evaluate.meteor=false",
]


def tiny_config(dataset, out, *overrides):
    from memcap_ray.recipe import RunConfig

    return load_config(RunConfig, None, [*TINY, f"data.dataset={dataset.location}", f"out={out}", *overrides])


def store_features(dataset, encoder=None):
    from memcap_ray.encoders.builtin import BuiltinEncoder
    from memcap_ray.encoders.store import FeatureStore, encode_examples

    encoder, examples = encoder or BuiltinEncoder(), list(dataset.examples())
    store = FeatureStore(dataset, encoder.fingerprint)
    store.write(dict(zip((example.hash for example in examples), encode_examples(encoder, examples), strict=True)))
    return store


def make_scenes(folder, name="scenes", **settings):
    from memcap_ray.data.scenes import ScenesConfig, generate_scenes

    dataset = generate_scenes(ScenesConfig(**settings), folder, name)
    store_features(dataset)
    return dataset


def make_job(dataset, out, *overrides):
    from memcap_ray.pipeline.training import pending_job
    from memcap_ray.runtime import Runtime

    config = tiny_config(dataset, out, *overrides)
    return pending_job(config, dataset, Location(out), Runtime(config.precision))


def train_here(dataset, out, *overrides):
    from memcap_ray.models.store import Model
    from memcap_ray.training.loop import train
    from memcap_ray.training.state import Workers

    train(make_job(dataset, out, *overrides), Workers(), lambda metrics, step: None)
    return Model.load(Location(out) / "model")


def split_of(model, dataset, name="test", limit=None):
    from memcap_ray.pipeline.splits import open_split

    if not (dataset.location / "features" / model.manifest.encoder_fingerprint).exists():
        store_features(dataset, model.encoder)
    return open_split(model, dataset, name, limit)


def entries_of(model, bank, dataset, name="train", limit=None):
    from memcap_ray.memory.bank.examples import BankImage
    from memcap_ray.memory.entries import encode_entries, transform_of

    split = split_of(model, dataset, name, limit)
    features = [image_features for batch in split.features() for image_features in batch]
    images = [
        BankImage(
            dataset.name,
            example.id,
            example.hash,
            example.captions,
            example.image,
            str(dataset.location),
            vectors.image_G,
        )
        for example, vectors in zip(split.examples, features, strict=True)
    ]
    return encode_entries(model, bank.manifest, transform_of(bank), images, features)


def make_bank(model, folder, shards=2, dataset=None, key=None, mixing=None, limit=None):
    """A bank of the model's training split, or of `dataset`'s. Every image is familiar to it."""
    from memcap_ray.building.encoding import provenance_of
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.memory.bank.adding import add
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.keys import read_captions
    from memcap_ray.memory.settings import KeyRecipe
    from memcap_ray.methods.mixture import Mixing

    dataset, settings = dataset or Dataset(model.manifest.training["dataset"]), mixing or Mixing(k=8, weight=0.5)
    split, transform = split_of(model, dataset, "train", limit), None
    if isinstance(settings, Mixing):
        transform = read_captions(model, split.references, next(split.features(10_000))).fit(key or KeyRecipe())
    provenance = provenance_of(model, settings, transform, [text for texts in split.references for text in texts])
    bank = Bank.create(folder, provenance, transform and transform.to_bytes(), shards, settings)
    add(bank, entries_of(model, bank, dataset, limit=limit))
    return bank.location


def similar_image(captions, vector=(1.0,), similarity=1.0, name="example", facts=None):
    """A search's result, made by hand."""
    import numpy as np

    from memcap_ray.memory.bank.examples import Kind
    from memcap_ray.memory.retrieval.neighbours import SimilarImage
    from memcap_ray.text.splitting import split_captions

    captions = list(captions)
    return SimilarImage(
        "set",
        name,
        captions,
        similarity,
        Kind.EXAMPLE,
        np.array(vector),
        split_captions(captions, None, facts),
        facts or {},
    )


def change_settings(bank, changes):
    from memcap_ray.memory.bank import edits
    from memcap_ray.methods import merged, settings_of

    return edits.change_settings(
        bank, lambda newest: settings_of(newest.method, merged(newest.method_settings, changes))
    )


def tiny_pretrained(folder):
    """The folder of a tiny, randomly initialised pretrained captioner, as `memcap run` would write it."""
    from memcap_ray.encoders.config import EncoderConfig
    from memcap_ray.models.config import PretrainedConfig
    from memcap_ray.models.store import Model
    from tests import tiny_hub

    config = PretrainedConfig(name=str(tiny_hub.captioner(Location(folder).path / "captioner")))
    encoder = EncoderConfig(backbone=str(tiny_hub.backbone(Location(folder).path / "backbone")), image_size=32)
    Model.pretrained(config, encoder, {"beam": 1, "max_tokens": 24}).manifest.write(Location(folder) / "model")
    return str(Location(folder) / "model")


def upload(folder, to):
    for name in Location(folder).walk():
        (Location(folder) / name).copy_to(to / name)
    return to


def copy_of(file, scale, quality):
    image, data = Image.open(file).convert("RGB"), io.BytesIO()
    image.resize((int(image.width * scale), int(image.height * scale))).save(data, "JPEG", quality=quality)
    return data.getvalue()


def shifted(file):
    """The same picture moved a little, which makes it a similar image and no copy."""
    image, data = Image.open(file).convert("RGB"), io.BytesIO()
    ImageChops.offset(image, image.width // 40).save(data, "PNG")
    return data.getvalue()
