"""What to serve. These are the `args` of a Serve config file."""

from pydantic import Field, field_validator

from memcap_ray.cluster.shards import TIMEOUT_SECONDS
from memcap_ray.core.config import Section
from memcap_ray.core.storage import Location


class ServeConfig(Section):
    model: str
    memory: str | None = None
    batch_size: int = Field(16, ge=1, le=128)
    """The most requests that are captioned together."""
    shard_timeout: float = Field(TIMEOUT_SECONDS, gt=0)
    """Seconds for one call to the shards, retries included."""
    threads: int | None = Field(None, ge=1)
    """For the model. By default half of its node's cores, which leaves the rest to the shards and the proxy."""

    @field_validator("model", "memory")
    @classmethod
    def _absolute(cls, where: str | None) -> str | None:
        return where and str(Location(where))  # replicas run in other folders
