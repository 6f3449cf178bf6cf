"""The n-gram method's formulas as plain loops, for examples that are all images."""

import math
from collections import Counter, defaultdict

import numpy as np

START, END = "<start>", "<end>"


def unit(vector):
    return vector / max(np.linalg.norm(vector), 1e-12)


def next_word_probabilities(said, image, examples, text_vectors, settings):
    """`examples` has a (vector, captions) pair for each, and a caption is a list of words."""
    vocabulary = {word for _, captions in examples for caption in captions for word in caption}
    mean = np.mean([text_vectors[word] for word in vocabulary], 0)
    vectors = {word: unit(text_vectors[word] - mean) for word in vocabulary} | dict.fromkeys((START, END), 0 * mean)
    centred_image = unit(image - np.mean([vector for vector, _ in examples], 0))
    regression, wording = example_weights(image, centred_image, examples, vectors, settings)

    def like(first, second):
        return (
            1
            if first == second
            else np.clip(settings.synonyms * vectors[first] @ vectors[second], 0, settings.most_alike)
        )

    estimated, usual, support, enders = Counter(), Counter(), defaultdict(float), set()
    last, second, third = [*reversed(said), START, START, START][:3]
    for (_, captions), fitted, share in zip(examples, regression, wording, strict=True):
        for caption in captions:
            padded = [START, START, START, *caption, END]
            enders.add(caption[-1])
            for place in range(3, len(padded)):
                word, mention = padded[place], min(padded[3:place].count(padded[place]), 2)
                estimated[word, mention] += fitted / len(captions)
                usual[word, mention] += share / len(captions)
                if (nearest := like(last, padded[place - 1])) >= settings.least_alike:
                    further = like(second, padded[place - 2]) * (1 + like(third, padded[place - 3]))
                    support[word] += (
                        share / len(captions) * math.exp(nearest * (settings.same_word + settings.context * further))
                    )

    scores = {}
    for word, total in support.items():
        mention = min(said.count(word), 2)
        ratio = (max(estimated[word, mention], 0) + settings.smoothing) / (usual[word, 0] + settings.smoothing)
        bonus = settings.tilt * math.log(ratio) + settings.image_match * vectors[word] @ centred_image
        if mention and usual[word, mention] < settings.smoothing / 2:
            bonus -= settings.repeat_penalty
        if word != END or last in enders:
            scores[word] = total * math.exp(0 if word == END else bonus)
    return {word: score / sum(scores.values()) for word, score in scores.items()}


def example_weights(image, centred_image, examples, vectors, settings):
    images, count = np.stack([vector for vector, _ in examples]), len(examples)
    similarities = images @ image
    width = settings.kernel_width * (1 - similarities).mean()
    # The regression with an intercept, as one bordered system.
    system = np.pad(np.exp((images @ images.T - 1) / width) + settings.ridge * np.eye(count), (0, 1), constant_values=1)
    system[-1, -1] = 0
    regression = np.linalg.solve(system, np.append(np.exp((similarities - 1) / width), 1))[:-1]

    texts = np.stack([unit(sum(vectors[word] for caption in captions for word in caption)) for _, captions in examples])
    texts = np.stack([unit(text) for text in texts - texts.mean(0)])
    correction = np.linalg.solve(texts @ texts.T + settings.caption_ridge * np.eye(count), texts @ centred_image)
    regression = regression + settings.caption_weight * (correction - correction.mean())
    flat, positive = np.exp(similarities / (2 * similarities.std())), np.maximum(regression, 0)
    return regression, (flat / flat.sum() + positive / positive.sum()) / 2
