"""One caption for every image: that of the most typical example. It is hard to beat where images tell little.

Copying is pooled with it, so an image that is very like an example, such as one just taught, still gets that caption.
"""

from collections.abc import Sequence
from itertools import islice

from pydantic import JsonValue

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.memory.bank.examples import IMAGE_SCHEMA, Kind, bank_images, serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.neighbours import SimilarImage, unit
from memcap_ray.memory.settings import Consensus, MethodSettings, TuneConfig
from memcap_ray.methods.base import Method, Proposal, Query, TuningStep
from memcap_ray.methods.copying import copy_of
from memcap_ray.metrics.cider import most_typical
from memcap_ray.text.splitting import split_captions

SAMPLE = 300
"""The most typical example is chosen among this many."""


class ConstantSettings(MethodSettings):
    METHOD = "constant"

    example: str | None = None
    """The example's serial number, in hexadecimal. Its text is not kept here, so that removing it takes effect."""
    consensus: Consensus | None = Consensus(lead=0.3)
    pooled: dict[str, dict[str, JsonValue]] = {"copying": {"nearest_images": 1}}  # noqa: RUF012


class Constant(Method):
    Settings = ConstantSettings

    def propose(self, settings: ConstantSettings, config: DecodeConfig, evidence: bool) -> list[Proposal]:
        record = self._record(settings.example) if settings.example else None
        return [self._proposal(record, query, config) if record else Proposal([]) for query in self.queries]

    def _record(self, number: str) -> SimilarImage | None:
        """Return the example with this serial number, or None if it was removed. It is read once for each version."""
        assert self.memory
        known = self.memory.datastore.derived
        if number not in known:
            known[number] = self._read(self.memory.bank, number)
        return known[number]

    def _read(self, bank: Bank, number: str) -> SimilarImage | None:
        columns = [name for name in IMAGE_SCHEMA.names if name != "pixels"]
        tables = (table for *_, table in bank.locate([int(number, 16)], columns))
        image = next((image for table in tables for image in bank_images(table)), None)
        if image is None:
            return None
        return SimilarImage(
            source=image.source,
            image_id=image.id,
            captions=image.captions,
            similarity=0.0,
            kind=image.kind,
            vector=unit(image.vector),
            split=split_captions(image.captions, self.tag_separator, image.facts),
            facts=image.facts,
            hash=image.hash,
        )

    def _proposal(self, record: SimilarImage, query: Query, config: DecodeConfig) -> Proposal:
        record = record._replace(similarity=float(record.vector @ unit(query.features.image_G)))
        if self.memory and self.memory.hides(record, query.features):
            return Proposal([])
        return Proposal([copy_of(record, record.captions[0], config, self.tag_separator)])

    @classmethod
    def steps(cls, memory: Memory, config: TuneConfig) -> Sequence[TuningStep]:
        """Only the most typical caption is tried. The best of several would owe its score to the tuning images."""
        examples = list(islice((image for image in memory.bank.images() if image.kind == Kind.EXAMPLE), SAMPLE))
        typical = [examples[row] for row in most_typical([image.captions for image in examples])[:1]]
        return [[{"example": f"{serial(image.source, image.id):x}"} for image in typical]]

    @classmethod
    def describe(cls, settings: ConstantSettings) -> str:
        return "the most typical example's caption"
