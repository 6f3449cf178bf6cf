"""The routes that show what a bank holds: its summary, its records, their thumbnails, and its history."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response
from starlette.exceptions import HTTPException

from memcap_ray.memory.bank import listing
from memcap_ray.memory.bank.commits import can_write
from memcap_ray.memory.bank.manifest import BankManifest, read_kept
from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving.access import Admitted, BankToRead, Right
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import BAD_BANK, BANK_PROBLEMS, problems, unavailable_on_error
from memcap_ray.serving.history import undoable_version
from memcap_ray.serving.schemas import (
    BankName,
    Change,
    Changes,
    History,
    Id,
    Listed,
    Listing,
    MemorySummary,
    Version,
    WhichRecords,
    WhichSource,
)

LONGEST_SIDE = 256
SHOWN_CHANGES = 5


def browsing_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix="/v1/memory")
    # A thumbnail holds a whole decoded image, and a search may read every caption. Captions need threads too.
    few_thumbnails, few_listings = asyncio.Semaphore(2), asyncio.Semaphore(2)

    def newest(name: str) -> Bank:
        return engine.memory(name).newest().bank

    def listable(name: str) -> Bank:
        bank = newest(name)
        if engine.config.redact:
            raise HTTPException(403, "this server redacts, so it does not list its bank's records")
        return bank

    def compare(name: str, version: int) -> Changes:
        bank = listable(name)
        if not {version - 1, version} <= set(bank.head.kept):
            raise HTTPException(404, f"the bank does not keep both version {version} and the one before it")
        with unavailable_on_error():
            compared = listing.changes(Bank(bank.location, version - 1), Bank(bank.location, version), SHOWN_CHANGES)
        changes = [
            Change(
                before=_listed(change.before) if change.before else None,
                after=_listed(change.after) if change.after else None,
            )
            for change in compared.changes
        ]
        return Changes(total=compared.total, changes=changes)

    def page(name: str, which: WhichRecords) -> Listing:
        bank = listable(name)
        with unavailable_on_error():
            matches = listing.list_records(bank, **which.model_dump(exclude={"bank"}))
        return Listing(
            bank_version=matches.bank_version, total=matches.total, records=list(map(_listed, matches.records))
        )

    bank_problems = {**BANK_PROBLEMS, 503: f"The {BAD_BANK}"}
    list_problems = {
        **bank_problems,
        403: f"{BANK_PROBLEMS[403]} Or the server redacts.",
        422: "An option is unknown or out of range.",
    }

    @router.get("", responses=problems(bank_problems))
    def memory(name: BankToRead, caller: Admitted, bank: BankName = None) -> MemorySummary:
        """What the bank's newest version holds, and what this server lets the caller do with it."""
        opened = newest(name)
        manifest = opened.manifest
        shown = manifest.model_dump(include=set(MemorySummary.model_fields))
        shown |= {"key": manifest.word_index and manifest.word_index.key, "mixing": manifest.method_settings}
        editable = caller.may(Right.EDIT, name) and can_write(opened.location)
        counts = manifest.counts.model_dump()
        return MemorySummary(**shown, **counts, editable=editable, redacted=engine.config.redact)

    @router.get("/examples", responses=problems(list_problems))
    async def list_examples(name: BankToRead, which: Annotated[WhichRecords, Query()]) -> Listing:
        """A page of the examples and corrections, the newest first."""
        async with few_listings:
            return await asyncio.to_thread(page, name, which)

    @router.get("/versions", responses=problems(bank_problems))
    def list_versions(name: BankToRead, bank: BankName = None) -> History:
        """The versions that can be rolled back to, the oldest first."""
        opened = newest(name)
        with unavailable_on_error():
            manifests, undoable = read_kept(opened.location, opened.head), undoable_version(opened)
        return History(versions=list(map(_version, manifests)), undoable=undoable)

    change_problems = {**list_problems, 404: f"{BANK_PROBLEMS[404]} Or this version, or the one before, is not kept."}

    @router.get("/versions/{version}", responses=problems(change_problems))
    async def show_changes(name: BankToRead, version: int, bank: BankName = None) -> Changes:
        """The records that a version added, changed or took back."""
        async with few_listings:
            return await asyncio.to_thread(compare, name, version)

    def picture(name: str, image_id: str, source: str | None) -> bytes | None:
        if engine.config.redact:
            return None
        bank = newest(name)
        with unavailable_on_error():
            sources = bank.sources_of(image_id) if source is None else [source]
            if len(sources) > 1:
                raise HTTPException(409, f"this id is used by {' and '.join(sources)}: choose one with ?source=")
            # The only files opened are those that the bank itself recorded.
            keys = [(image_source, image_id) for image_source in sources]
            return next(iter(bank.pictures(keys, LONGEST_SIDE).values()), None)

    jpeg = {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}}
    responses = problems(
        {
            **bank_problems,
            404: "The bank or the image is absent, the image's file has gone or changed, or the server redacts.",
            409: "Several sources have this id.",
            422: "An option is unknown, or the id is too long.",
        }
    )
    responses[200] = {"description": f"At most {LONGEST_SIDE} pixels on a side.", "content": jpeg}

    @router.get("/examples/{id:path}/thumbnail", response_class=Response, responses=responses)
    async def show_thumbnail(name: BankToRead, id: Id, which: Annotated[WhichSource, Query()]) -> Response:
        """A small copy of an image in the bank."""
        async with few_thumbnails:
            data = await asyncio.to_thread(picture, name, id, which.source)
        if data is None:
            raise HTTPException(404, "there is no thumbnail for this id")
        return Response(data, media_type="image/jpeg", headers={"Cache-Control": "no-store"})  # it may be removed

    return router


def _version(manifest: BankManifest) -> Version:
    details = manifest.model_dump(include={"version", "time", "action"})
    counts = manifest.counts.model_dump(include={"images", "corrections"})
    return Version(**details, **counts, kind=manifest.kind_of_edit)


def _listed(record: listing.Record) -> Listed:
    """Leave out the path of the record's file."""
    return Listed(**{key: getattr(record, key) for key in Listed.model_fields})
