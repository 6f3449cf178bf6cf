"""The config of a pretrained model: its name and its prompt."""

from pydantic import Field

from memcap_ray.core.config import Section
from memcap_ray.models.pretrained.names import DEFAULT_MODEL, PROMPT_MARK, SCHEME

DECODE = {"beam": 1, "max_tokens": 64}
"""The default decoding settings of a model that is given as hf:NAME, and so has no config."""


class PretrainedConfig(Section):
    name: str = DEFAULT_MODEL.removeprefix(SCHEME)
    """A Hugging Face model's NAME or NAME@REVISION, or a folder."""
    prompt: str = Field("Describe this image in one short sentence.", max_length=2000)

    @classmethod
    def fields_of(cls, source: str) -> dict[str, str]:
        name, has_prompt, prompt = source.removeprefix(SCHEME).partition(PROMPT_MARK)
        return {"name": name} | ({"prompt": prompt} if has_prompt else {})

    @property
    def source(self) -> str:
        return SCHEME + self.name + ("" if self.prompt == PretrainedConfig().prompt else PROMPT_MARK + self.prompt)
