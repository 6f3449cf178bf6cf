"""The server's settings, which are also the `args` of a Serve config file."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from memcap_ray.cluster.shards.datastore import TIMEOUT_SECONDS
from memcap_ray.core.config import Section
from memcap_ray.core.precision import Precision
from memcap_ray.core.storage import Location
from memcap_ray.models.config import is_pretrained

TOKEN_VARIABLE = "MEMCAP_API_TOKEN"
"""Holds the token for edits, which is not in `args` because Serve shows those in its status and its logs."""


class ServeConfig(Section):
    model: str
    memory: str | None = None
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
    """For the model. By default the CPUs that its replica reserves, or else its share of the node's."""
    shard_timeout: float = Field(TIMEOUT_SECONDS, gt=0)
    """Seconds for one call to the shards, retries included."""
    shard_replicas: int = Field(1, ge=0, le=16)
    """Actors for each shard. With 0 there are none, and each captioner searches the whole bank in its own process."""
    shard_gpus: float = Field(0, ge=0, le=1)
    """The share of a GPU that each shard actor reserves and searches on."""

    @field_validator("model", "memory")
    @classmethod
    def _absolute(cls, where: str | None) -> str | None:
        return where if not where or is_pretrained(where) else str(Location(where))  # replicas run in other folders

    @model_validator(mode="before")
    @classmethod
    def _room_for_the_least(cls, fields: Any) -> Any:
        least = fields.get("min_replicas") if isinstance(fields, dict) else None
        return {"max_replicas": least} | fields if least else fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shard_gpus and not (self.memory and self.shard_replicas):
            raise ValueError("shard_gpus is for shard actors: give a memory, and shard_replicas of 1 or more")
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas cannot be above max_replicas")
        return self
