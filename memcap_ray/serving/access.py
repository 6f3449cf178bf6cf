"""Who is asking, and which banks they may use. Routes get their bank from here and nowhere else.

A bank that a caller may not use gets the same answer as one that does not exist, so that no name can be guessed.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from memcap_ray.serving.address import is_loopback
from memcap_ray.serving.errors import NoSuchBank
from memcap_ray.serving.tokens import (
    CAPTION_TOKEN_VARIABLE,
    DEFAULT_BANK,
    TOKEN_VARIABLE,
    BankTokens,
    token_variable,
)

CHALLENGE = {"WWW-Authenticate": "Bearer"}
_BEARER = HTTPBearer(
    auto_error=False,
    description=f"{TOKEN_VARIABLE} or {CAPTION_TOKEN_VARIABLE}, with _NAME after it for a named bank.",
)


class Right(IntEnum):
    """Each includes those before it."""

    CAPTION = 1
    READ = 2
    EDIT = 3


@dataclass(frozen=True)
class Caller:
    rights: Mapping[str, Right]
    """For each bank that the caller may use."""
    default: str
    """The bank for a request that names none: the only one that its token opens, or else the one called default."""
    lacks_token: bool
    """Whether the server has tokens, and the request has none of them."""

    def may(self, right: Right, bank: str) -> bool:
        return self.rights.get(bank, 0) >= right

    def bank(self, name: str | None, right: Right) -> str:
        """Return the name of the bank that a request asks for, or raise if the caller may not use it in this way."""
        bank = self.default if name is None else name
        if self.may(right, bank):
            return bank
        if self.rights.get(bank) is Right.CAPTION:
            raise HTTPException(403, f"this token can only caption; the one in {token_variable(bank)} lists and edits")
        if self.rights.get(bank) is Right.READ:
            raise HTTPException(403, f"edits are off: start the server with {token_variable(bank)} set")
        if self.lacks_token:
            raise _token_needed()
        missing = "no default bank, so name one" if name is None else "no bank of that name"
        raise NoSuchBank(f"there is {missing}; /v1/models lists those that you can use")


async def _identify(
    request: Request, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> Caller:
    tokens: Mapping[str, BankTokens] = request.app.state.tokens
    by_token = _rights_of(credentials.credentials if credentials else "", tokens)
    open_banks = {bank: Right.READ for bank, bank_tokens in tokens.items() if bank_tokens.is_open}
    lacks_token = not by_token and len(open_banks) < len(tokens)
    if open_banks and (reason := _why_foreign(request)):
        if not by_token:
            raise HTTPException(403, f"without a token, this server answers only its own machine, and {reason}")
        open_banks = {}
    default = next(iter(by_token)) if len(by_token) == 1 else DEFAULT_BANK
    return Caller(open_banks | by_token, default, lacks_token)


def _rights_of(sent: str, tokens: Mapping[str, BankTokens]) -> dict[str, Right]:
    sent_bytes = sent.encode("latin-1")  # as Starlette decoded the header
    rights = {}
    for bank, bank_tokens in tokens.items():
        for token, right in ((bank_tokens.caption, Right.CAPTION), (bank_tokens.full, Right.EDIT)):
            if token and secrets.compare_digest(sent_bytes, token.encode()):
                rights[bank] = right
    return rights


def _why_foreign(request: Request) -> str | None:
    """Return why a request may have come from another machine, or from another site's page in a browser on this one."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not (request.client and is_loopback(request.client.host)):
        return "this request came from another"
    if not is_loopback(_host_name(host)):  # any site can point its own name at 127.0.0.1
        return "the Host header names another"
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        return "the Origin header names another site"
    # A browser sends no Origin for an <img>. A link to this server may be followed from anywhere.
    from_other_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if from_other_site and request.headers.get("sec-fetch-dest") != "document":
        return "another site's page sent this request"
    return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _token_needed() -> HTTPException:
    return HTTPException(401, "send the bank's token, in the header `Authorization: Bearer TOKEN`", CHALLENGE)


Anyone = Annotated[Caller, Depends(_identify)]


async def admit(caller: Anyone) -> Caller:
    """Refuse a caller who may use no bank, before the request's body is read."""
    if not caller.rights:
        raise _token_needed()
    return caller


Admitted = Annotated[Caller, Depends(admit)]


# These read the query themselves. Declared here, `bank` would stop FastAPI from describing a route's model of options.
async def _bank_to_read(request: Request, caller: Admitted) -> str:
    return caller.bank(request.query_params.get("bank"), Right.READ)


async def _bank_to_edit(request: Request, caller: Admitted) -> str:
    return caller.bank(request.query_params.get("bank"), Right.EDIT)


BankToRead = Annotated[str, Depends(_bank_to_read)]
BankToEdit = Annotated[str, Depends(_bank_to_edit)]
