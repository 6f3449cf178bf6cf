"""The Python API: load a model, caption and explain images, and edit the memory. It starts no cluster."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, overload

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import EndpointDown, EndpointRefused, InputError, NoCaption
from memcap_ray.core.progress import Progress
from memcap_ray.core.storage import Where, digest
from memcap_ray.data.images import ImageInput
from memcap_ray.encoders.base import Features
from memcap_ray.inference import (
    ENCODED_TOGETHER,
    all_encoded,
    caption_features,
    decode_config,
    encode_images,
    settings_without_effect,
    stored_features,
)
from memcap_ray.memory import corrections
from memcap_ray.memory.bank import adding, listing, removing
from memcap_ray.memory.bank.examples import BankImage
from memcap_ray.memory.bank.segments import Entries
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries, transform_of, writer_model
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.facts import checked_facts
from memcap_ray.memory.reader import Memory, MemoryReader, load_model, model_of, warn_if_weight_is_zero
from memcap_ray.memory.records import bank_image, bank_text, checked_caption, file_bytes
from memcap_ray.models.store import Model

Facts = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Correction:
    id: str
    before: str
    after: str
    bank_version: int
    lookalikes: list[str]
    """The ids of the bank's examples that are copies of the image, and so get this caption too."""
    overlaps: str | None
    """An earlier correction of the same picture that stays, as it does when this one is exact."""


class Captioner:
    """Captions images and edits a bank; make one with `Captioner.load`. Every call sees the bank's newest version."""

    def __init__(
        self,
        model: Model,
        memory: Callable[[], Memory] | None = None,
        model_lock: AbstractContextManager | None = None,
        add: Callable[..., adding.Added] = adding.add,
    ) -> None:
        """A server passes `model_lock` and `add`. The lock is held while the model computes, not while `add` writes."""
        self._model, self._memory, self._model_lock, self._add = model, memory, model_lock or nullcontext(), add
        self._writer_model = model

    @classmethod
    def load(
        cls,
        model: Where | None = None,
        memory: Where | None = None,
        device: str | None = None,
        precision: str | None = None,
    ) -> Self:
        """Load a model and its bank from folders or object-storage URIs. By default a GPU is used if there is one.

        `model` may be hf:NAME or openai:NAME, and by default is the bank's own. `precision` is auto, fp32, bf16 or
        int8; by default that in MEMCAP_PRECISION, or else auto.
        """
        bank = None if memory is None else Bank(memory)
        if not model:
            if bank is None:
                raise InputError("say what to load: a model, a memory, or both")
            model = model_of(bank)
        loaded = load_model(model, bank, device, precision)
        return cls(loaded, None if memory is None else MemoryReader.open(loaded, memory))

    @classmethod
    def from_examples(
        cls,
        examples: Any,
        images: Where | None = None,
        out: Where = "runs/auto",
        settings: Mapping[str, Any] | None = None,
        precision: str | None = None,
    ) -> Self:
        """Do what `memcap run auto` does, in this process, and load the result.

        `examples` is a file or folder in any format that memcap imports, or a pandas or Arrow table. `settings` has
        config keys, as in `{"data.caption_column": "title", "method": "ngram"}`.
        """
        from memcap_ray.pipeline.from_examples import run_on_examples  # captioning alone never imports training

        folder = run_on_examples(examples, images, out, settings or {}, precision)
        return cls.load(folder / "model", folder / "memory", precision=precision)

    @overload
    def caption(self, images: ImageInput, *, facts: Facts = None, **decode: Any) -> str: ...
    @overload
    def caption(self, images: Sequence[ImageInput], *, facts: Facts = None, **decode: Any) -> list[str]: ...
    def caption(self, images: Any, *, facts: Facts = None, **decode: Any) -> str | list[str]:
        """A caption for one image (a path, bytes or a Pillow image), or a list of them for a list.

        `facts` is what you know of them, such as `{"brand": "Puma"}`: one mapping for all, or a list with one for each.
        Other keywords change the decoding settings, as in `beam=5`, `unsure="keep"`, `prefix="Puma"` or `ban=["sale"]`.
        """
        texts = [caption.caption for caption in self._describe(_listed(images), facts, False, decode)]
        return texts[0] if isinstance(images, ImageInput) else texts

    @overload
    def explain(self, images: ImageInput, *, facts: Facts = None, evidence: bool = True, **decode: Any) -> Caption: ...
    @overload
    def explain(
        self, images: Sequence[ImageInput], *, facts: Facts = None, evidence: bool = True, **decode: Any
    ) -> list[Caption]: ...
    def explain(
        self, images: Any, *, facts: Facts = None, evidence: bool = True, **decode: Any
    ) -> Caption | list[Caption]:
        """As `caption`, with each one's confidence and, unless `evidence` is off, the evidence for each word."""
        captions = self._describe(_listed(images), facts, evidence, decode)
        return captions[0] if isinstance(images, ImageInput) else captions

    def explain_ids(self, dataset: Where, ids: Sequence[str], **decode: Any) -> list[Caption]:
        """As `explain`, from a dataset's stored features: the only way for a model trained on imported ones."""
        self._warn_of(decode, depth=3)
        batches = stored_features(self._model, dataset, [ids] if isinstance(ids, str) else ids)
        return [caption for features in batches for caption in self._from_features(features, True, decode)]

    def add(
        self,
        images: Sequence[ImageInput],
        captions: Sequence[str | Sequence[str]],
        ids: Sequence[str | int] | None = None,
        source: str = "examples",
        replace: bool = False,
        facts: Facts = None,
    ) -> adding.Added:
        """Add images to the bank, each with one caption or a list. An id defaults to the image's content hash."""
        memory = self._editable()
        are_lists = not isinstance(images, ImageInput) and not isinstance(captions, str)
        if not are_lists or not len(images) == len(captions) == len(ids or images):
            raise InputError("give lists of the same length: one item of `captions`, and of `ids`, for each image")
        if not images:
            return adding.Added(memory.bank.version)
        per_image = [[item] if isinstance(item, str) else item for item in captions]
        texts = [[checked_caption(text) for text in image_captions] for image_captions in per_image]
        features = self._encode(images, self._writer(), self._facts_of_each(facts, len(images)))
        rule = self._model.manifest.encoder.pixels
        records = [
            bank_image(image, source, str(ids[row]) if ids else None, texts[row], features[row], rule)
            for row, image in enumerate(images)
        ]
        warn_if_weight_is_zero(memory.bank)
        return self._add(memory.bank, self._entries(memory, records, features), replace)

    def add_text(self, captions: str | Sequence[str], replace: bool = False) -> adding.Added:
        """Add captions that have no image, such as a glossary. The model's backbone must be a SigLIP."""
        memory = self._editable()
        texts = list(dict.fromkeys(map(checked_caption, [captions] if isinstance(captions, str) else captions)))
        if not texts:
            return adding.Added(memory.bank.version)
        writer = self._writer()
        with self._model_lock:
            features = writer.text_features(texts)
        warn_if_weight_is_zero(memory.bank)
        return self._add(memory.bank, self._entries(memory, list(map(bank_text, texts, features)), features), replace)

    def correct(
        self,
        image: ImageInput,
        caption: str,
        id: str | None = None,
        *,
        teach: bool | None = None,
        exact: bool | None = None,
        facts: Facts = None,
    ) -> Correction:
        """Pin a caption, so that this image and its resized or recompressed copies get exactly this text.

        With `teach`, similar images learn from it too. With `exact`, only these very pixels get it, and no copy.
        Left out, each stays as an earlier correction of the picture has it, or else is off.
        """
        self._editable()
        caption, image_facts = checked_caption(caption), self._facts_of_each(facts, 1)
        features = self._encode(_listed([image]), facts=image_facts)
        before, writer = self._before(features), self._writer()
        for_bank = features if writer is self._model else self._encode([image], writer, image_facts)
        stored = self._store([self._draft(for_bank, [caption])], corrections.Request(teach, exact, id, restore=True))
        after = self._from_features(features)[0].caption
        return Correction(
            str(stored.ids[0]), before, after, stored.bank_version, stored.lookalikes[0], stored.overlaps[0]
        )

    def correct_many(
        self,
        images: Sequence[ImageInput],
        captions: Sequence[str],
        *,
        teach: bool | None = None,
        exact: bool | None = None,
        replace: bool = False,
        facts: Facts = None,
    ) -> corrections.Corrections:
        """As `correct` for each image, in one version: all of them, or none.

        An image that was removed from the bank is skipped, unless `replace` puts it back.
        """
        version = self._editable().bank.version
        if isinstance(images, ImageInput) or isinstance(captions, str) or len(images) != len(captions):
            raise InputError("give lists of the same length: one caption for each image")
        if len(images) > corrections.MAX_CORRECTIONS:
            raise InputError(f"one version takes at most {corrections.MAX_CORRECTIONS:,} corrections")
        if not images:
            return corrections.Corrections(version, [], [], [], [])
        drafts, progress = [], Progress("Read", len(images))
        rows = zip(
            _listed(images), list(map(checked_caption, captions)), self._facts_of_each(facts, len(images)), strict=True
        )
        for batch in batched(rows, 2 * ENCODED_TOGETHER):
            sources, texts, batch_facts = zip(*batch, strict=True)
            drafts.append(self._draft(self._encode(sources, self._writer(), batch_facts), texts))
            progress.advance(len(batch))
        return self._store(drafts, corrections.Request(teach, exact, restore=replace))

    def list_memory(
        self, search: str | None = None, corrections: bool = False, offset: int = 0, limit: int | None = listing.PAGE
    ) -> listing.Listing:
        """A page of the bank's records, the newest first. `search` is looked for in their captions, ids and names."""
        return listing.list_records(self._editable().bank, search, corrections, offset, limit)

    def remove(
        self, ids: str | int | Sequence[str | int] = (), image: ImageInput | None = None, source: str | None = None
    ) -> removing.Receipt:
        """Hide images by id, or by a file's exact bytes, at once and in every version. `memory compact` erases them."""
        hashes = [] if image is None else [digest(file_bytes(image, self._model.manifest.encoder.pixels))]
        named = [str(ids)] if isinstance(ids, str | int) else list(map(str, ids))
        return removing.remove(self._editable().bank, named, hashes, source, self._model.trained_on)

    def _writer(self) -> Model:
        """Return the bank's own model, which makes its new entries. It is usually the one that captions."""
        self._writer_model = writer_model(self._editable().bank, self._writer_model)
        return self._writer_model

    def _encode(
        self, images: Sequence[ImageInput], model: Model | None = None, facts: Sequence[Mapping[str, str]] = ()
    ) -> list[Features]:
        with self._model_lock:
            return all_encoded(encode_images(model or self._model, images, facts=facts))

    def _facts_of_each(self, facts: Facts, images: int) -> list[dict[str, str]]:
        if facts is None:
            return [{}] * images
        rows = [facts] * images if isinstance(facts, Mapping) else facts
        if not isinstance(rows, Sequence) or len(rows) != images or not all(isinstance(row, Mapping) for row in rows):
            raise InputError("`facts` is one mapping from names to values, or a list with one for each image")
        known = self._memory().bank.manifest.facts if self._memory else []
        return [checked_facts(row, known) for row in rows]

    def _before(self, features: Sequence[Features]) -> str:
        try:
            return self._from_features(features)[0].caption
        except (NoCaption, EndpointDown, EndpointRefused):
            # The image can still be corrected.
            return ""

    def _draft(self, features: Sequence[Features], captions: Sequence[str]) -> corrections.Drafts:
        writer, bank = self._writer(), self._editable().bank
        with self._model_lock:
            return corrections.draft(writer, bank, features, captions)

    def _store(self, drafts: Sequence[corrections.Drafts], request: corrections.Request) -> corrections.Corrections:
        if request.teach:
            warn_if_weight_is_zero(self._editable().bank)
        return corrections.store(self._writer_model, self._editable, drafts, request, self._add)

    def _entries(self, memory: Memory, records: Sequence[BankImage], features: Sequence[Features]) -> Entries:
        bank = memory.bank
        bank.check_model(self._writer_model.fingerprint, self._writer_model.source)
        with self._model_lock:
            return encode_entries(self._writer_model, bank.manifest, transform_of(bank), records, features, bank)

    def _describe(
        self, images: Sequence[ImageInput], facts: Facts, evidence: bool, decode: dict[str, Any]
    ) -> list[Caption]:
        self._warn_of(decode, depth=4)
        captions = []
        for batch in batched(zip(images, self._facts_of_each(facts, len(images)), strict=True), 8 * ENCODED_TOGETHER):
            sources, batch_facts = zip(*batch, strict=True)
            captions += self._from_features(self._encode(sources, facts=batch_facts), evidence, decode)
        return captions

    def _warn_of(self, decode: dict[str, Any], depth: int) -> None:
        bank = self._memory().bank if self._memory and "beam" in decode else None
        for message in settings_without_effect(self._model, decode, bank):
            warnings.warn(message, stacklevel=depth)

    def _from_features(
        self, features: Sequence[Features], evidence: bool = False, decode: dict[str, Any] | None = None
    ) -> list[Caption]:
        config = decode_config(self._model, decode)
        memory = self._memory() if self._memory else None
        with self._model_lock:
            captions = caption_features(self._model, features, config, memory, evidence)
        for caption, image in zip(captions, features, strict=True):
            if error := caption.as_error(image.source):
                raise error
        return captions

    def _editable(self) -> Memory:
        if self._memory is None:
            raise InputError("this captioner has no memory: use Captioner.load(memory=BANK)")
        return self._memory()


def _listed(images: Any) -> list[ImageInput]:
    listed: list[Any] = [images] if isinstance(images, ImageInput | io.IOBase) else list(images)
    if wrong := [image for image in listed if not isinstance(image, ImageInput)]:
        raise InputError(f"an image is a path, bytes or a Pillow image, not {type(wrong[0]).__name__}")
    return listed
