"""Each bank's tokens.

Tokens come from the environment and not from the settings, which Serve shows in its status and its logs.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from memcap_ray.core.errors import InputError

DEFAULT_BANK = "default"
TOKEN_VARIABLE = "MEMCAP_API_TOKEN"
CAPTION_TOKEN_VARIABLE = "MEMCAP_CAPTION_TOKEN"


@dataclass(frozen=True)
class BankTokens:
    full: str = field(default="", repr=False)
    """Captions with the bank, lists it and edits it."""
    caption: str = field(default="", repr=False)
    """Only captions with it."""

    @property
    def is_open(self) -> bool:
        """Whether the bank has no token, so that any program on this machine may read it."""
        return not (self.full or self.caption)


def token_variable(bank: str, variable: str = TOKEN_VARIABLE) -> str:
    """Return the name of the environment variable that holds this kind of token for a bank."""
    return variable if bank == DEFAULT_BANK else f"{variable}_{re.sub('[.-]', '_', bank).upper()}"


def read_tokens(banks: Iterable[str]) -> dict[str, BankTokens]:
    def read(bank: str, variable: str) -> str:
        return os.environ.get(token_variable(bank, variable), "").strip()

    tokens = {bank: BankTokens(read(bank, TOKEN_VARIABLE), read(bank, CAPTION_TOKEN_VARIABLE)) for bank in banks}
    full_tokens = {bank_tokens.full: bank for bank, bank_tokens in tokens.items() if bank_tokens.full}
    for bank, bank_tokens in tokens.items():
        if owner := full_tokens.get(bank_tokens.caption):
            raise InputError(
                f"{token_variable(bank, CAPTION_TOKEN_VARIABLE)} is the same as {token_variable(owner)}, so it would "
                "list and edit too: give it a secret of its own"
            )
    return tokens


def stray_variables(banks: Iterable[str]) -> list[str]:
    """Return the token variables that are set and belong to none of these banks."""
    kinds = (TOKEN_VARIABLE, CAPTION_TOKEN_VARIABLE)
    used = {token_variable(bank, kind) for bank in banks for kind in kinds}
    return sorted(name for name, value in os.environ.items() if name.startswith(kinds) and name not in used and value)
