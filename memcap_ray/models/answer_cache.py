"""An endpoint's answers, kept on this machine so that no request is paid for twice.

A file is named by a hash of the request. It holds the answer, and the content hashes of the image and of the examples.
It holds no prompt, pixel, address or key.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from memcap_ray.core.cache import cache_folder
from memcap_ray.models.chat import ChatAnswer


def answers_folder() -> Path:
    return cache_folder("answers")


def _file(key: str) -> Path:
    return answers_folder() / key[:2] / f"{key}.json"


def stored_answer(key: str) -> ChatAnswer | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(_file(key).read_bytes())["answer"]
        return ChatAnswer(**fields | {"log_probs": [tuple(piece) for piece in fields["log_probs"]]})
    return None


def store_answer(key: str, answer: ChatAnswer, image_hashes: Sequence[str]) -> None:
    """Nothing waits for the disk: if the file is damaged or cannot be written, the answer is asked for again."""
    with suppress(OSError):
        answers_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _file(key).parent.mkdir(exist_ok=True)
        _file(key).write_text(json.dumps({"images": list(image_hashes), "answer": asdict(answer)}))


def erase_answers(image_hashes: Collection[str]) -> int:
    """Delete every answer that describes one of these images or may quote its captions. Return how many."""
    erased = 0
    for file in answers_folder().glob("*/*.json") if image_hashes else ():
        with suppress(FileNotFoundError):
            content = file.read_text(errors="replace")  # a damaged file is searched too
            if any(piece in image_hashes for piece in content.split('"')):
                file.unlink()
                erased += 1
    return erased
