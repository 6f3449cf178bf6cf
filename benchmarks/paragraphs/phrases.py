"""The phrases that stand in for DenseCap's in the ablation. No detector knows X-rays, so they come from the reports."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from memcap_ray.text.words import is_punctuation, join, sentences

FUNCTION_SHARE = 0.3
"""A word counts as a function word, like "the", if this share of the images have it. No phrase holds one."""
MIN_IMAGES = 3
"""A phrase must describe this many images. A rarer one would leak a training image's caption to the model."""
MAX_WORDS = 3


def common_phrases(captions: Iterable[Sequence[str]], count: int) -> tuple[str, ...]:
    """Return the runs of content words that the most images have. `captions` has one item for each image."""
    images = [[sentence for text in texts for sentence in sentences(text.lower())] for texts in captions]
    frequency = Counter(word for image in images for word in {word for sentence in image for word in sentence})

    def is_content(word: str) -> bool:
        return frequency[word] < FUNCTION_SHARE * len(images) and not is_punctuation(word)

    images_with: Counter[str] = Counter()
    for image in images:
        runs = [list(run) for sentence in image for content, run in groupby(sentence, is_content) if content]
        images_with.update({join(run[-length:]) for run in runs for length in range(1, MAX_WORDS + 1)})
    kept = sorted(
        (phrase for phrase in images_with if images_with[phrase] >= MIN_IMAGES),
        key=lambda phrase: (-images_with[phrase], phrase),
    )
    return tuple(kept[:count])
