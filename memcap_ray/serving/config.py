"""The server's settings, which are also the `args` of a Serve config file."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from memcap_ray.core.config import Section
from memcap_ray.core.precision import Precision
from memcap_ray.core.storage import Location
from memcap_ray.models.config import is_pretrained
from memcap_ray.serving.tokens import DEFAULT_BANK, BankTokens, read_tokens, stray_variables, token_variable

MAX_BANK_NAME = 64


class ServeConfig(Section):
    model: str
    memory: str | None = None
    """The bank called default, which answers a request that names none."""
    banks: dict[str, str] = {}  # noqa: RUF012
    """More banks of the same model, by the names that requests give as `bank`."""
    precision: Precision | None = None
    """For the encoder and a pretrained model. By default MEMCAP_PRECISION where the application is built, or auto."""
    redact: bool = False
    """Show nothing of the bank's records: no ids, captions or thumbnails."""
    degraded: bool = False
    """While a shard is lost, answer from the others and say so, in place of a 503."""
    batch_size: int = Field(16, ge=1, le=128)
    """The most requests that are captioned together."""
    max_requests: int = Field(64, ge=1)
    """The most images that one replica holds, waiting or under way. One more gets a 503 at once."""
    min_replicas: int = Field(1, ge=1)
    """Captioner replicas that always run. From 2, they lie on several nodes, so that a node's loss stops no service."""
    max_replicas: int = Field(1, ge=1)
    """Up to this many, Serve adds captioner replicas while each holds more than a batch of requests."""
    threads: int | None = Field(None, ge=1)
    """The model's threads. By default the CPUs that its replica reserves, or else its share of the node's."""
    shard_timeout: float = Field(10.0, gt=0)
    """Seconds for one call to the shards, retries included."""
    shard_replicas: int = Field(1, ge=0, le=16)
    """Actors for each shard. With 0 there are none, and each captioner searches the whole bank in its own process."""
    shard_gpus: float = Field(0, ge=0, le=1)
    """The share of a GPU that each shard actor reserves and searches on."""

    @field_validator("model", "memory")
    @classmethod
    def _absolute(cls, where: str | None) -> str | None:
        return where if not where or is_pretrained(where) else str(Location(where))  # replicas run in other folders

    @field_validator("banks")
    @classmethod
    def _named(cls, banks: dict[str, str]) -> dict[str, str]:
        for name, where in banks.items():
            if not (re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII) and len(name) <= MAX_BANK_NAME and where):
                raise ValueError(
                    f"a bank needs a folder, and a name of up to {MAX_BANK_NAME} ASCII letters, digits, dots, hyphens "
                    f"and underscores, not {name}={where}"
                )
        return {name: str(Location(where)) for name, where in banks.items()}

    @property
    def all_banks(self) -> dict[str, str]:
        return ({DEFAULT_BANK: self.memory} if self.memory else {}) | self.banks

    @property
    def names(self) -> list[str]:
        """The names that requests can give. With no bank, `default` stands for the model alone."""
        return list(self.all_banks) or [DEFAULT_BANK]

    def tokens(self) -> dict[str, BankTokens]:
        """Read the tokens for each of those names from the environment."""
        return read_tokens(self.names)

    def without_effect(self) -> list[str]:
        """Return a warning for each setting, and each token in the environment, that this server has no use for."""
        idle = [] if self.all_banks else ["redact", "degraded", "shard_replicas", "shard_timeout"]
        changed = [key for key in idle if getattr(self, key) != ServeConfig.model_fields[key].default]
        warnings = [f"{key} has no effect without a bank" for key in changed]
        if self.all_banks and self.degraded and not self.shard_replicas:
            warnings.append("degraded has no effect with shard_replicas 0, since no shard can be lost")
        return warnings + [f"{name} is the token of no bank here" for name in stray_variables(self.names)]

    @model_validator(mode="before")
    @classmethod
    def _default_max_replicas(cls, fields: Any) -> Any:
        """Let `max_replicas` default to `min_replicas`."""
        least = fields.get("min_replicas") if isinstance(fields, dict) else None
        return {"max_replicas": least} | fields if least else fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.memory and DEFAULT_BANK in self.banks:
            raise ValueError(f"memory is the bank called {DEFAULT_BANK}, so no other can have that name")
        taken: dict[str, str] = {}
        for name, where in self.all_banks.items():
            for what, shared in (("token variable", token_variable(name)), ("folder", Location(where).real.uri)):
                if (other := taken.setdefault(shared, name)) != name:
                    raise ValueError(f"the banks {other} and {name} would share the {what} {shared}")
        if self.shard_gpus and not (self.all_banks and self.shard_replicas):
            raise ValueError("shard_gpus is for shard actors: give a memory, and shard_replicas of 1 or more")
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas cannot be above max_replicas")
        return self
