"""Fei's method: a decoder's prediction is mixed, at every token, with the words that followed its nearest keys.

With no bank, or at weight 0, it is the decoder alone. `memory/mixing.py` has the mixture itself.

Shapes: R rows, K neighbours, S those with the chosen token, T tokens, M regions.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import psutil
import torch
from pydantic import Field

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.constraints import WithNewWords
from memcap_ray.decoding.search import Hypothesis, search
from memcap_ray.encoders.base import Features
from memcap_ray.memory.evidence import Neighbour, Region, Token, Word, whole_image
from memcap_ray.memory.mixing import MemoryDecoder, Mix, Recall
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.nearest_images import NearestImagesSearch
from memcap_ray.memory.retrieval.neighbours import Source
from memcap_ray.memory.retrieval.retrievers import (
    ExtendedVocabulary,
    Neighbours,
    Queries,
    Search,
    whole_bank_retriever,
)
from memcap_ray.memory.settings import Consensus, MethodSettings, TuneConfig
from memcap_ray.memory.word_index import OpenWordIndex, word_index_for
from memcap_ray.methods.base import Candidate, Method, Proposal, Query, TuningStep
from memcap_ray.methods.spelling import Speller
from memcap_ray.models.decoder import Decoder, Regions
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import BREAK, END, Lexicon, Piece
from memcap_ray.text.splitting import stored_token

SHOWN_REGIONS = 5
"""How many regions a word lists, or a quarter of the image's if that is more."""
WHOLE_SMALL_BANK = 256
"""The `nearest_images` that is used for the whole bank when each image is left out, as only in a small bank."""
USUAL_VOTES = tuple(Consensus(likelihood=likelihood) for likelihood in (1, 0.3, 0.1, 0))
_SPELLING_VOTES = 3
"""The most neighbours that decide a word's spelling."""
_CACHED_K = 64
_CPU_BATCH_BYTES = 1 << 30
"""A node may run several workers, and on a CPU a larger batch is no quicker."""


class Mixing(MethodSettings):
    METHOD = "mixture"

    k: int = Field(32, ge=1, le=1024)
    temperature: float = Field(0.3, gt=0)
    """In units of the bank's distance scale."""
    weight: float = Field(0.3, ge=0, le=1)
    """The memory's share of the probability."""
    nearest_images: int | None = Field(None, ge=1, le=1024)
    """Search only the words of this many most similar images. None searches the whole bank, as the paper does."""

    def in_effect(self, leaves_one_out: bool) -> "Mixing":
        if not self.weight:
            return Mixing(weight=0)
        if leaves_one_out and not self.nearest_images:  # a search of the whole bank would find the image's own words
            return self.model_copy(update={"nearest_images": WHOLE_SMALL_BANK})
        return self


class Mixture(Method):
    Settings = Mixing
    READS_WORD_INDEX = True

    def __init__(self, model: Model, memory: Memory | None, queries: Sequence[Query], tuning: bool = False) -> None:
        super().__init__(model, memory, queries, tuning)
        self.regions = model.regions([query.features for query in queries])
        self.decoder: Decoder = _CachedStart(model.decoder) if tuning else model.decoder
        self._cached_search: _CachedSearch | None = None

    @cached_property
    def index(self) -> OpenWordIndex:
        assert self.memory
        return word_index_for(self.model, self.memory)

    def propose(self, settings: Mixing, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        lexicon, decoder = self.model.vocabulary, self.decoder
        if evidence and hasattr(decoder, "with_attention"):
            decoder = decoder.with_attention()
        opened = self._open_search(settings) if self.memory and settings.weight else None
        words = opened.vocabulary if opened else ExtendedVocabulary(len(lexicon))
        speller = Speller(lexicon, config, lambda piece: words.number(stored_token(piece)))
        if opened:
            mix = Mix(settings.k, settings.temperature, settings.weight)
            decoder = MemoryDecoder(decoder, opened, self.index.transform, mix, evidence)
        elif config.has_rules:
            decoder = WithNewWords(decoder, len(lexicon), len(words))
        beams = search(decoder, self.regions, config, speller.constraints)
        if not (settings.consensus or config.has_rules):
            beams = [hypotheses[:1] for hypotheses in beams]

        supporters = [[_supporters(hypothesis, len(lexicon)) for hypothesis in hypotheses] for hypotheses in beams]
        sources = self._sources([entry for image in supporters for beam in image for token in beam for entry in token])

        def candidate(hypothesis: Hypothesis, entries: list[list[int]], features: Features) -> Candidate:
            cited = [[sources[entry] for entry in of_token] for of_token in entries]
            spellings = [
                _spelling(token, place, cited[place], lexicon) for place, token in enumerate(hypothesis.tokens)
            ]
            spelt = speller.spell(
                hypothesis, spellings, [[source.caption for source in of_token] for of_token in cited]
            )
            explain = partial(self._explain, hypothesis, spelt.pieces, features, settings)
            return Candidate(spelt.text, hypothesis.score, 0.0, spelt.log_probs, spelt.truncated, explain=explain)

        return [
            Proposal([candidate(*pair, query.features) for pair in zip(hypotheses, entries, strict=True)])
            for query, hypotheses, entries in zip(self.queries, beams, supporters, strict=True)
        ]

    def _open_search(self, settings: Mixing) -> Search:
        known, device = len(self.model.vocabulary), self.model.device
        if count := settings.nearest_images:
            nearest = [[self.index.handle_of(record) for record in query.similar(count)] for query in self.queries]
            image_part = self.index.transform.image_part(self.regions.image_BG.to(device))
            return NearestImagesSearch(self.index.datastore, nearest, known, image_part)
        if self._cached_search and settings.k <= _CACHED_K:
            return self._cached_search
        opened = whole_bank_retriever(self.index.datastore, device).open(self.regions.image_BG, known)
        if self.tuning and settings.k <= _CACHED_K:
            opened = self._cached_search = _CachedSearch(opened)
        return opened

    def _sources(self, entries: Sequence[int]) -> dict[int, Source]:
        """Look up the image and caption that each entry came from, in one call to the shards."""
        wanted = sorted(set(entries) - {-1})
        return dict(zip(wanted, self.index.datastore.describe(wanted), strict=True)) if wanted else {}

    def _explain(self, hypothesis: Hypothesis, pieces: list[Piece], features: Features, settings: Mixing) -> list[Word]:
        lexicon = self.model.vocabulary
        steps = list(zip(hypothesis.traces, hypothesis.rows, strict=True))
        recalled = [trace.recall.values.entries_RK[row].tolist() for trace, row in steps if trace.recall]
        sources = self._sources([entry for entries in recalled for entry in entries])
        tokens = []
        for (trace, row), piece, log_prob in zip(steps, pieces, hypothesis.log_probs, strict=False):
            token = Token(lexicon.label(piece.spelling), math.exp(log_prob), math.exp(log_prob))
            if trace.recall:
                _add_recall(token, piece.token, trace.recall, row)
                token.temperature = settings.temperature
                token.neighbours = _neighbours(lexicon, trace.recall, row, sources)
            tokens.append(token)
        attention_TM = torch.stack([trace.attention_RM[row] for trace, row in steps]).float().cpu().numpy()
        return [
            Word(word, sentence, _regions(attention_TM[places].mean(0), features), [tokens[place] for place in places])
            for word, sentence, places in lexicon.spans(pieces)
        ]

    @classmethod
    def why_not(cls, model: Model) -> str | None:
        return None if model.has_decoder else "it has no decoder"

    @classmethod
    def needs_examples(cls, settings: Mixing) -> bool:
        return False

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        """The weight is tried again once the other settings have moved. A vote comes last, as it is slow."""
        weights = [{"weight": weight, "consensus": None} for weight in config.weights]
        searches = config.nearest_images or ((16, 64) if memory.bank.manifest.is_huge else ())
        votes = USUAL_VOTES if config.consensus is None else config.consensus
        return [
            [{"nearest_images": count} for count in searches],
            weights,
            [{"temperature": temperature} for temperature in config.temperatures],
            [{"k": k} for k in config.ks],
            weights,
            [{"consensus": vote.model_dump()} for vote in votes],
        ]

    @classmethod
    def batch_size(
        cls, model: Model, memory: Memory | None, settings: Mixing, config: DecodeConfig, at_most: int
    ) -> int:
        """Return how many images fit, if their KV cache and nearest images' keys get a quarter of the free memory."""
        at_most = min(at_most, getattr(model.decoder, "most_images", None) or at_most)
        bytes_per_image = getattr(model.decoder, "cache_bytes", lambda beam, tokens: 0)(config.beam, config.max_tokens)
        if memory and settings.nearest_images:
            counts = memory.bank.manifest.counts
            width = word_index_for(model, memory).transform.width
            bytes_per_image += (
                4 * width * counts.entries * settings.nearest_images // max(counts.images, settings.nearest_images)
            )
        if bytes_per_image:
            at_most = min(at_most, _spare_bytes(model.device) // bytes_per_image)
        return max(1, at_most)

    @classmethod
    def describe(cls, settings: Mixing) -> str:
        if not settings.weight:
            return "weight 0 (no memory)"
        among = f", among the {settings.nearest_images} nearest images" if settings.nearest_images else ""
        return f"k {settings.k}, temperature {settings.temperature:g}, weight {settings.weight:g}{among}"


def _spare_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return min(psutil.virtual_memory().available // 4, _CPU_BATCH_BYTES)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 4


def _supporters(hypothesis: Hypothesis, known: int) -> list[list[int]]:
    """Return, for each token, the nearest entries that offered it. It has none if it came mostly from the model."""
    supporters: list[list[int]] = []
    steps = zip(hypothesis.tokens, hypothesis.traces, hypothesis.rows, hypothesis.log_probs, strict=True)
    for token, trace, row, log_prob in steps:
        supporters.append([])
        if trace.recall is None or token in (END, BREAK):
            continue
        _, tokens_RK, entries_RK, shares_RK, weight_R = trace.recall.values
        needed = math.exp(log_prob) / 2 if token < known else 0
        if weight_R[row] < needed:
            continue
        same_K = tokens_RK[row] == token
        shares_S = shares_RK[row, same_K]
        if weight_R[row] * shares_S.sum() >= needed:
            near_S = shares_S >= shares_S.max(initial=0) / 4  # far ones have no vote
            supporters[-1] = entries_RK[row, same_K][near_S][:_SPELLING_VOTES].tolist()
    return supporters


def _spelling(token: int, place: int, sources: list[Source], lexicon: Lexicon) -> str | None:
    """Spell a token as its sources do, or as the model does. None is for a word that only the user gave."""
    # A capital that only began a caption must not move into the middle of one.
    alike = [source.spelling for source in sources if (source.position == 0) == (place == 0)]
    if token >= len(lexicon):
        return next(iter(alike or [source.spelling for source in sources]), None)
    # One caption's stray capital does not overrule the model's spelling; agreement does.
    return alike[0] if len(set(alike)) == 1 else lexicon.spelling(token)


def _add_recall(token: Token, number: int, recall: Recall, row: int) -> None:
    same_K = recall.values.tokens_RK[row] == number
    token.weight = float(recall.values.weight_R[row])
    token.p_memory = float(recall.values.shares_RK[row, same_K].sum())
    assert recall.model_RV is not None
    token.p_model = math.exp(recall.model_RV[row, number]) if number < recall.model_RV.shape[1] else 0.0


def _neighbours(lexicon: Lexicon, recall: Recall, row: int, sources: dict[int, Source]) -> list[Neighbour]:
    columns = recall.values.entries_RK[row], recall.values.distances_RK[row], recall.values.shares_RK[row]
    neighbours = []
    for entry, distance, share in zip(*(column.tolist() for column in columns), strict=True):
        if source := sources.get(entry):
            place = source.source, source.image_id, source.caption, source.position
            neighbours.append(Neighbour(*place, lexicon.label(source.spelling), distance, share, source.text_only))
    return neighbours


def _regions(attention_M: np.ndarray, features: Features) -> list[Region]:
    if not attention_M.any():  # the model gives no map
        return whole_image()
    attention_M = attention_M[: len(features.vectors_MD)]
    most_attended = np.argsort(-attention_M, kind="stable")[: max(SHOWN_REGIONS, len(attention_M) // 4)]
    return [
        Region(
            index,
            float(attention_M[index]),
            None if features.boxes_M4 is None else [round(edge, 4) for edge in features.boxes_M4[index].tolist()],
            features.phrases[index] if features.phrases else None,
        )
        for index in most_attended.tolist()
    ]


class _CachedStart:
    """A decoder that reads its one batch of images once, which is most of a pretrained model's work."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.step, self.reorder = decoder, decoder.step, decoder.reorder
        self.waits_for_host = getattr(decoder, "waits_for_host", False)
        self.first: Any = None

    def start(self, regions: Regions) -> Any:
        if self.first is None:
            self.first = self.decoder.start(regions)
        return self.first


class _CachedSearch:
    """Caches a search's answers by image and words so far, since tuning's trials mostly write the same words."""

    waits_for_host = True

    def __init__(self, search: Search) -> None:
        self.search, self.vocabulary = search, search.vocabulary
        self.by_path: dict[bytes, tuple[np.ndarray, ...]] = {}

    def nearest(self, queries: Queries, k: int) -> Neighbours:
        paths = [row.tobytes() for row in torch.column_stack([queries.image_R, queries.said_RT]).cpu().numpy()]
        if missing := [row for row, path in enumerate(paths) if path not in self.by_path]:
            new = self.search.nearest(Queries(*(column[missing] for column in queries)), _CACHED_K)
            rows = zip(*(column.cpu().numpy() for column in new), strict=True)
            self.by_path.update(zip((paths[row] for row in missing), rows, strict=True))
        columns = zip(*(self.by_path[path] for path in paths), strict=True)
        return Neighbours(*(torch.tensor(np.stack(column)[:, :k], device=queries.image_R.device) for column in columns))
