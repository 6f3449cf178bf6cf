"""How a pretrained model is named: `hf:NAME[@REVISION][?prompt=TEXT]`. One string can go wherever a folder can."""

from memcap_ray.core.errors import InputError

SCHEME = "hf:"
PROMPT_MARK = "?prompt="
"""All that follows it is the prompt, as typed."""
DEFAULT_MODEL = f"{SCHEME}HuggingFaceTB/SmolVLM-256M-Instruct"


def is_pretrained(source: object) -> bool:
    return str(source).startswith(SCHEME)


def with_prompt(source: str, prompt: str) -> str:
    if not is_pretrained(source):
        raise InputError(
            f"--prompt is for an hf:NAME model, and {source} is a folder, whose settings are fixed. "
            f"`memcap memory rebuild BANK --model 'hf:NAME{PROMPT_MARK}TEXT'` moves a bank to another prompt"
        )
    return f"{source.partition(PROMPT_MARK)[0]}{PROMPT_MARK}{prompt}"
