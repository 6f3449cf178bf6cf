"""The ledger of removed images. It holds digests only, so that it can outlive the images that it stands for."""

import json
from typing import Self

from memcap_ray.core.storage import digest
from memcap_ray.memory.bank.drafts import Draft
from memcap_ray.memory.bank.manifest import Damaged, named_checksum, read_file
from memcap_ray.memory.bank.store import Bank


class Ledger:
    def __init__(self, digests: set[str]) -> None:
        self.digests = digests

    @classmethod
    def read(cls, bank: Bank) -> Self:
        if not (name := bank.head.ledger):
            return cls(set())
        try:
            return cls(set(json.loads(read_file(bank.location / name, named_checksum(name)))))
        except Damaged:
            if (newest := bank.latest()).head.ledger == name:
                raise
            return cls.read(newest)  # only the newest ledger is kept, and it holds the older ones

    def write(self, draft: Draft) -> None:
        text = json.dumps(sorted(self.digests), indent=0)
        draft.manifest.ledger = f"ledgers/{draft.manifest.version:06d}-{digest(text)}.json"
        (draft.location / draft.manifest.ledger).write_text(text)

    def bar_identity(self, source: str, image_id: str) -> None:
        self.digests.add(_mark("identity", source, image_id))

    def bar_content(self, content_hash: str) -> None:
        self.digests.add(_mark("content", content_hash))

    def bars(self, source: str, image_id: str, content_hash: str) -> bool:
        return bool(self.digests) and not self.digests.isdisjoint(
            (_mark("identity", source, image_id), _mark("content", content_hash))
        )


def _mark(*parts: str) -> str:
    return digest(json.dumps(parts))
