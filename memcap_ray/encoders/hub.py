"""Finding a Hugging Face model by NAME, NAME@REVISION or folder, and loading its parts.

Finding a folder or a pinned name imports none of Hugging Face's libraries, which take seconds.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from memcap_ray.core.cache import cache_folder, remembered
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import digest

_COMMIT = re.compile("[0-9a-f]{40}")
_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")


@dataclass(frozen=True)
class Checkpoint:
    """One version of a model: a folder, or a commit of a repository on the hub."""

    path: str
    commit: str | None = None

    @property
    def name(self) -> str:
        return f"{self.path}@{self.commit}" if self.commit else self.path

    @cached_property
    def identity(self) -> str:
        """A hash that changes when any of the model's files does."""
        if self.commit:
            return digest(self.name)
        files = [file for file in sorted(Path(self.path).expanduser().iterdir()) if file.suffix in _MODEL_FILES]
        return digest(*(file.name for file in files), files_checksum(files))

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its `config.json`, which is all that this downloads."""
        with hub_errors(self.name):
            file = _download_config(self.path, self.commit) if self.commit else Path(self.path, "config.json")
            return dict(json.loads(file.expanduser().read_bytes()))

    @property
    def is_siglip(self) -> bool:
        return self.config.get("model_type") == "siglip"

    def load(self, part: Any, **options: Any) -> Any:
        """Call a transformers class's `from_pretrained`. Code that comes with the model is never run."""
        import transformers
        from huggingface_hub.utils import enable_progress_bars

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if log.isEnabledFor(logging.INFO) and not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
            enable_progress_bars()  # those of downloads, which the hub's client shows only in a terminal
        path = self.path if self.commit else Path(self.path).expanduser()
        with hub_errors(self.name):
            return part.from_pretrained(path, revision=self.commit or "main", trust_remote_code=False, **options)


def find_checkpoint(name: str) -> Checkpoint:
    """Resolve a name. Unless it is a folder or names a commit, the hub is asked, once in a process."""
    if not name:
        raise InputError("hf: needs a model's name, as in hf:HuggingFaceTB/SmolVLM-256M-Instruct")
    if Path(name).expanduser().is_dir():
        return Checkpoint(name)
    repository, _, revision = name.partition("@")
    if _COMMIT.fullmatch(revision):
        return Checkpoint(repository, revision)
    with hub_errors(name):
        return Checkpoint(repository, _download_config(repository, revision or None).parent.name)


@lru_cache
def _download_config(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, "config.json", revision=revision))


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turn a failure to download or to load a model into an InputError."""
    try:
        yield
    except Exception as error:
        from huggingface_hub.errors import LocalEntryNotFoundError
        from huggingface_hub.utils import httpx
        from safetensors import SafetensorError

        causes = list(_causes(error))
        if any(isinstance(cause, httpx.TransportError | LocalEntryNotFoundError) for cause in causes):
            raise InputError(
                f"cannot download the Hugging Face model {name}: {_first_line(causes[-1])}. Check the connection, "
                "HF_ENDPOINT and HF_HUB_OFFLINE, or give a folder that holds the model"
            ) from None
        if not isinstance(error, OSError | ValueError | ImportError | SafetensorError | httpx.HTTPError):
            raise
        problem = _first_line(error)
        if "trust_remote_code" in str(error):
            problem = "it needs code of its own, which memcap does not run"
        raise InputError(f"cannot load the Hugging Face model {name}: {problem}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def files_checksum(files: Iterable[Path]) -> str:
    """Hash the files' contents. While their places, sizes and times stay the same, they are read only once."""
    states = {file: file.stat() for file in files}
    stamps = (f"{file.resolve()} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}\n" for file, s in states.items())
    return remembered(cache_folder("checksums", f"{digest(*stamps)}.json"), lambda: digest(*map(_sha256, states)))


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
