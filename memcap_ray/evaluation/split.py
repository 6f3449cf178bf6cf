"""A split's images, captions and stored features, ready to be decoded and scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.encoders.base import Features
from memcap_ray.encoders.store import FeatureStore
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.settings import Fact


@dataclass
class Split:
    dataset: Dataset
    name: str
    examples: list[Example]
    store: FeatureStore

    @property
    def references(self) -> list[list[str]]:
        return [example.captions for example in self.examples]

    def without_facts(self) -> "Split":
        return replace(self, examples=[replace(example, facts={}) for example in self.examples])

    def has_facts(self, facts: Sequence[Fact]) -> bool:
        return any(known_facts(example.facts, facts) for example in self.examples)

    def features(self, size: int = 512) -> Iterator[list[Features]]:
        """Yield the features in the examples' order, `size` at a time."""
        for batch in batched(self.examples, size):
            yield self.store.of_examples(batch)


def scored_examples(dataset: Dataset, split: str, limit: int | None = None) -> list[Example]:
    examples = [example for example in dataset.sample(split, limit) if example.captions]
    if len(examples) < 2:
        raise InputError(
            f"the {split} split of {dataset.location} has {len(examples)} captioned images; CIDEr needs at least 2, "
            "since it weighs words by how few images have them"
        )
    return examples
