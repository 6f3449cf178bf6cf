"""The three splits: their names, and a stable choice for data that comes without one."""

import re

from memcap_ray.core.storage import digest

SPLITS = ("train", "val", "test")
SPELLINGS = {
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def hashed_split(key: str) -> str:
    """Choose a split by hash: 80% train, 10% val and 10% test. Adding images therefore never moves one."""
    return {8: "val", 9: "test"}.get(int(digest("split ", key), 16) % 10, "train")


def split_in_name(file_name: str) -> str | None:
    """The split that a name such as captions_val2017.json gives, if it gives exactly one."""
    named = {SPELLINGS[word] for word in re.findall("[a-z]+", file_name.lower()) if word in SPELLINGS}
    return named.pop() if len(named) == 1 else None
