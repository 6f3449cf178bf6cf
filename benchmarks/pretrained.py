"""Greedy captions from a pretrained model with no memory, against the library's own `generate`: tokens and time.

    python benchmarks/pretrained.py IMAGE [IMAGE ...] [--model hf:NAME]

Both sides start from the same pixels and take turns. Ours includes the whole-image vector. Prints JSON.
"""

import argparse
import json
import time

import torch
import transformers

from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import beam_search
from memcap_ray.encoders.pretrained import load_pretrained
from memcap_ray.models.config import DEFAULT_MODEL
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import END, SUBWORD_OFFSET

CONFIG = DecodeConfig(beam=1, max_tokens=64)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    model = Model.load(options.model, None)
    settings = model.manifest.architecture.model.pretrained
    pretrained = load_pretrained(settings.name, str(model.device))
    folder, dtype = pretrained.model.name_or_path, pretrained.model.dtype
    library = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(model.device)
    ends = set(torch.tensor(library.generation_config.eos_token_id).flatten().tolist())

    def ours(image: object) -> list[int]:
        return beam_search(model.decoder, model.regions(model.encode([image])), CONFIG)[0].tokens

    def theirs(image: object) -> list[int]:
        inputs = pretrained.inputs(image, settings.prompt).to(model.device, dtype)
        tokens = library.generate(**inputs, do_sample=False, max_new_tokens=CONFIG.max_tokens)
        return [
            END if token in ends else SUBWORD_OFFSET + token
            for token in tokens[0, inputs["input_ids"].shape[1] :].tolist()
        ]

    images, seconds, same, length = [load_image(file) for file in options.images], {ours: 0.0, theirs: 0.0}, 0, 0
    ours(images[0]), theirs(images[0])
    for image in images:
        said = []
        for side in seconds:
            started = time.perf_counter()
            said.append(side(image))
            seconds[side] += time.perf_counter() - started
        same, length = same + (said[0] == said[1]), length + len(said[1])
    times = {"seconds_each": seconds[ours] / len(images), "times_the_library": seconds[ours] / seconds[theirs]}
    print(json.dumps({"images": len(images), "identical": same, "tokens": length, **times}, indent=2))


if __name__ == "__main__":
    main()
