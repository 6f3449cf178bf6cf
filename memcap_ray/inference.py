"""The one way from an image to its caption. Python, the CLI, bulk jobs, evaluation, tuning and the server all call it.

image, facts -> encoder -> similar examples -> its own caption? -> familiar? -> a method's candidates -> a choice
             -> each word's rating -> the unsure words left out -> a caption with its confidence and evidence
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from memcap_ray.choosing import choose, judges_needed, propose, search_config
from memcap_ray.core.batches import batched
from memcap_ray.core.config import validate
from memcap_ray.core.errors import InputError, NoCaption
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.images import MAX_PIXELS, ImageInput
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import beam_for
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore, sync_with_source
from memcap_ray.finishing import finish, raters_of, unrated, unsure_mode, with_remaining_words
from memcap_ray.memory import confidence, steering
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption, Pin, quoted_words, with_evidence
from memcap_ray.memory.facts import GivenFacts, agree, known_facts
from memcap_ray.memory.pins import EXAMPLES_CHECKED, find_example
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage
from memcap_ray.memory.settings import MethodSettings
from memcap_ray.memory.word_index import MOST_DERIVED_IMAGES
from memcap_ray.methods import default_method, method_named, settings_of
from memcap_ray.methods.base import Method, Query
from memcap_ray.methods.mixture import Mixing
from memcap_ray.methods.prompted import Prompting
from memcap_ray.models.connection import requests_in_flight
from memcap_ray.models.store import Model
from memcap_ray.text.tags import edit_tags

ENCODED_TOGETHER = 16
BATCH_ROWS = 384
"""The most images times beams that are decoded together."""


def caption_features(
    model: Model,
    features: Sequence[Features],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
    own_captions: bool = True,
) -> list[Caption]:
    """Caption encoded images. One that is in the bank gets its own caption, unless `own_captions` is off."""
    unsure_mode(config, memory.bank.manifest if memory else None)
    if memory is None:
        return _without_memory(model, features, config, evidence)
    method, settings = method_for(model, memory)
    captions: list[Caption] = []
    for batch in batched(features, batch_size(model, memory, settings, config, evidence)):
        queries = dict(enumerate(look_up(memory, batch, similar_needed(settings, memory))))
        answers = _own_captions(queries, config, memory, evidence) if own_captions else {}
        rest = {row: query for row, query in queries.items() if row not in answers}
        familiar = {row: query for row, query in rest.items() if is_familiar(query, memory, settings)}
        unfamiliar = {row: query.features for row, query in rest.items() if row not in familiar}
        if familiar:
            batch_method = method(model, memory, list(familiar.values()))
            answers |= zip(familiar, _captions(batch_method, settings, config, evidence), strict=True)
        if unfamiliar:
            answers |= zip(unfamiliar, _unfamiliar(model, list(unfamiliar.values()), config, evidence), strict=True)
        captions += [answers[row] for row in queries]
    return captions


def method_for(model: Model, memory: Memory) -> tuple[type[Method], MethodSettings]:
    """Return the memory's method and its settings or, if this model cannot run that, the model's default method."""
    name, fields = memory.method, memory.settings
    is_guest = model.fingerprint != memory.bank.manifest.model_fingerprint
    if method_named(name).why_not(model) or (is_guest and model.speaks):  # a captioner is brought to be used
        # Deriving a word index reads every example, so that is left to the banks that were made for Fei's method.
        has_keys = name == Mixing.METHOD and memory.bank.manifest.counts.images <= MOST_DERIVED_IMAGES
        name = Prompting.METHOD if model.chat and not has_keys else default_method(model).Settings.METHOD
        fields = fields if name == memory.method else memory.bank.manifest.settings.get(name, {})
    return method_named(name), settings_of(name, fields).in_effect(memory.leaves_one_out)


def similar_needed(settings: MethodSettings, memory: Memory) -> int:
    voters = settings.consensus.images if settings.consensus else 0
    pooled = (similar_needed(settings_of(name, fields), memory) for name, fields in settings.pooled.items())
    return max(settings.nearest_images or 0, voters, *pooled, judges_needed(memory))


def look_up(memory: Memory, features: Sequence[Features], count: int) -> list[Query]:
    """Find each image's similar examples. This is the only search for them; all that follows reads its result."""
    manifest = memory.bank.manifest
    given = [known_facts(image.facts, manifest.facts) for image in features]
    nearest = memory.similar_images(features, max(count, steering.LOOKED_UP) if any(given) else count)
    texts = memory.similar_images(features, count, "texts") if manifest.counts.texts else [[] for _ in features]
    queries = []
    for image, values, images, matching_texts in zip(features, given, nearest, texts, strict=True):
        examples = steering.steered(images, values, manifest.facts, count)
        facts = GivenFacts(values, manifest.facts, [*examples, *images], manifest.tag_separator)
        queries.append(Query(image, examples, matching_texts, facts, images[:EXAMPLES_CHECKED]))
    return queries


def files_together(model: Model) -> int:
    """Return how many files to caption at once. An endpoint is kept busy while the slowest answers are awaited."""
    return max(ENCODED_TOGETHER, 8 * requests_in_flight()) if model.endpoint else ENCODED_TOGETHER


def batch_size(
    model: Model, memory: Memory | None, settings: MethodSettings, config: DecodeConfig, evidence: bool = False
) -> int:
    config = search_config(settings, config, None)
    at_most = max(1, BATCH_ROWS // config.beam // (4 if evidence else 1))
    return method_named(settings.METHOD).batch_size(model, memory, settings, config, at_most)


def is_familiar(query: Query, memory: Memory, settings: MethodSettings) -> bool:
    if not memory.calibration and not method_named(settings.METHOD).needs_examples(settings):
        return True  # nothing has been measured, and the decoder can speak by itself
    return confidence.is_familiar([*query.lookalikes[:1], *query.texts[:1]], memory.calibration)


def _own_captions(
    queries: dict[int, Query], config: DecodeConfig, memory: Memory, evidence: bool
) -> dict[int, Caption]:
    """Answer each image that has a correction or, unless variety is asked for, that is one of the examples."""
    corrections, captions = memory.corrections([query.features for query in queries.values()]), {}
    for (row, query), correction in zip(queries.items(), corrections, strict=True):
        record = correction.record if correction else None
        if not (record or config.sample):
            record = find_example(query.features, query.lookalikes, memory.bank)
        if record and not agree(record.facts, query.facts.values):  # the same photo stands for another product
            continue
        if record and (caption := _pinned(record, config, memory.bank.manifest.tag_separator, evidence)):
            captions[row] = caption
    return captions


def _pinned(record: SimilarImage, config: DecodeConfig, tag_separator: str | None, evidence: bool) -> Caption | None:
    """Return a record's first caption that the rules allow. A list of tags is edited to fit them."""
    if tag_separator and config.has_rules:
        own = record.captions[0]
        text = edit_tags(own, tag_separator, config.prefix, config.require or (), config.ban or ())
    else:
        own = text = next(filter(config.allows, record.captions), "")
    if not text:
        return None
    pin = Pin(record.image_id, record.similarity, "correction" if record.kind.is_correction else "example")
    caption = Caption(text, pinned=pin)
    if not evidence:
        return caption
    reason = f"from your {pin.kind} for this image"
    words = [replace(word, confidence=1.0, reason=reason) for word in quoted_words(record, own, tag_separator)]
    return with_remaining_words(caption, words)


def _captions(method: Method, settings: MethodSettings, config: DecodeConfig, evidence: bool) -> list[Caption]:
    choices = [choose(ballot, settings, config) for ballot in propose(method, settings, config, evidence)]
    memory, captions = method.memory, []
    raters = raters_of(method.model, memory, choices, config) if memory else [None] * len(choices)
    for choice, rater in zip(choices, raters, strict=True):
        if (failure := choice.ballot.proposal.failure) and not choice.winner.text:
            captions.append(Caption("", confidence=0.0, failure=failure))
            continue
        # A decoder's own probability says something. That of a few examples' words would be near 1 for any image.
        is_known = choice.winner.log_probs and not method.needs_examples(settings)
        sure = confidence.mean_probability(choice.winner.log_probs) if is_known else 0.0
        if not (memory and rater):
            captions.append(unrated(choice, config, evidence, sure))
            continue
        caption, signals = finish(rater, memory.calibration, unsure_mode(config, memory.bank.manifest), evidence)
        sure = confidence.confidence(memory.calibration, signals) if memory.calibration else sure
        captions.append(replace(caption, confidence=round(sure, 3) if caption.caption else 0.0))
    return captions


def _unfamiliar(model: Model, features: Sequence[Features], config: DecodeConfig, evidence: bool) -> list[Caption]:
    if model.manifest.architecture.model.fallback:
        captions = _without_memory(model, features, config, evidence)
    else:
        captions = [with_evidence(Caption(""), []) if evidence else Caption("") for _ in features]
    return [replace(caption, confidence=0.0, unfamiliar=True) for caption in captions]


def _without_memory(model: Model, features: Sequence[Features], config: DecodeConfig, evidence: bool) -> list[Caption]:
    if (speaker := model.speaker) is not model:
        sources = [image.source for image in features if image.source is not None]
        if len(sources) < len(features):
            raise NoCaption("the memory holds nothing like this image, and the fallback model needs its file")
        features = all_encoded(encode_images(speaker, sources))
    method, config = default_method(speaker), config.model_copy(update={"unsure": None})
    settings = method.Settings()
    batches = batched(map(Query, features), batch_size(speaker, None, settings, config, evidence))
    return [
        caption for batch in batches for caption in _captions(method(speaker, None, batch), settings, config, evidence)
    ]


def caption_images(
    model: Model,
    sources: Sequence[ImageInput],
    config: DecodeConfig,
    memory: Memory | None = None,
    evidence: bool = False,
    facts: Sequence[Mapping[str, str]] = (),
) -> list[Caption | Exception]:
    """Each image's caption, or the error that it caused. One bad image does not cost the others theirs."""
    encoded = encode_images(model, sources, facts=facts)
    good = [image for image in encoded if isinstance(image, Features)]
    captions = iter(_caption_or_isolate(model, good, config, memory, evidence))
    return [outcome if isinstance(outcome, Exception) else next(captions) for outcome in encoded]


def _caption_or_isolate(
    model: Model, features: Sequence[Features], config: DecodeConfig, memory: Memory | None, evidence: bool
) -> Sequence[Caption | Exception]:
    try:
        captions = caption_features(model, features, config, memory, evidence)
        return [caption.as_error(image.source) or caption for caption, image in zip(captions, features, strict=True)]
    except NoCaption as error:
        if len(features) == 1:
            return [error]
        return [_caption_or_isolate(model, [image], config, memory, evidence)[0] for image in features]


def encode_images(
    model: Model,
    sources: Sequence[ImageInput],
    names: Sequence[str | None] = (),
    facts: Sequence[Mapping[str, str]] = (),
) -> list[Features | Exception]:
    """Each image's features, or its error. Few are held at once, since small files can decode to gigabytes.

    `names` are what the errors call the images; by default, their paths.
    """
    model.encoder  # noqa: B018  # a failure to load it is no image's fault
    outcomes: dict[int, Features | Exception] = {}
    held: dict[int, Image.Image] = {}

    def encode(images: dict[int, Image.Image]) -> None:
        try:
            for row, features in zip(images, model.encode(list(images.values())), strict=True):
                outcomes[row] = replace(features, source=sources[row], facts=facts[row] if facts else {})
        except Exception as error:
            if len(images) == 1:
                outcomes.update(dict.fromkeys(images, error))
            else:  # find the image that caused it
                for row, image in images.items():
                    encode({row: image})

    for row, source in enumerate(sources):
        try:
            held[row] = model.load_image(source, names[row] if names else None)
        except Exception as error:  # Pillow's decoders raise nearly anything at a damaged file
            outcomes[row] = error if isinstance(error, InputError) else InputError(f"cannot read the image: {error!r}")
        held_pixels = sum(image.width * image.height for image in held.values())
        if len(held) == ENCODED_TOGETHER or held_pixels > MAX_PIXELS // 2:
            encode(held)
            held.clear()
    encode(held)
    return [outcomes[row] for row in range(len(outcomes))]


def stored_features(model: Model, dataset: Where, ids: Sequence[str]) -> Iterator[list[Features]]:
    """Yield the features of a dataset's images, a few at a time. An unknown id is refused before the first."""
    opened = Dataset(dataset)
    store = FeatureStore(opened, model.manifest.encoder_fingerprint)
    sync_with_source(store, model.manifest.encoder, from_model=True)
    examples = opened.find(ids)
    store.locate([example.hash for example in examples])
    yield from map(store.of_examples, batched(examples, 2 * ENCODED_TOGETHER))


def all_encoded(encoded: Sequence[Features | Exception]) -> list[Features]:
    """Return the features from `encode_images`, or raise its first error."""
    for error in (outcome for outcome in encoded if isinstance(outcome, Exception)):
        raise error
    return [outcome for outcome in encoded if isinstance(outcome, Features)]


def decode_config(model: Model, changes: Mapping[str, Any] | None = None) -> DecodeConfig:
    """The model's own decoding settings, with a caller's changes."""
    return validate(DecodeConfig, {**model.manifest.decode, **(changes or {})})


def settings_without_effect(model: Model, changes: Mapping[str, Any], bank: Bank | None) -> list[str]:
    """Return a warning for each of a caller's decoding settings that the search will not use as given."""
    config, given = decode_config(model, changes), {key for key, value in changes.items() if value is not None}
    if config.sample:
        return [f"{key} has no effect with sample" for key in ("beam", "length_penalty") if key in given]
    warnings = [f"{key} has no effect without sample" for key in ("temperature", "seed") if key in given]
    if model.endpoint:
        unused = (key for key in ("beam", "length_penalty", "trigram_penalty") if key in given)
        return warnings + [f"{key} has no effect on a model behind an endpoint" for key in unused]
    settings = settings_of(bank.manifest.method, bank.manifest.method_settings) if bank else MethodSettings()
    if "beam" in given and (beam := search_config(settings.in_effect(False), config, None).beam) > config.beam:
        need = "the required words need" if beam == beam_for(config) else "the bank's vote among captions needs"
        warnings.append(f"beam {config.beam} is raised to {beam}, which {need}")
    return warnings


def warn_of_settings(model: Model, changes: Mapping[str, Any], bank: Bank | None) -> None:
    for warning in settings_without_effect(model, changes, bank):
        log.warning("Warning: %s", warning)
    if bank and bank.manifest.calibration and bank.manifest.model_fingerprint != model.fingerprint:
        log.warning("Warning: the bank was tuned with another model, so the confidence is 0 for what this one writes")
