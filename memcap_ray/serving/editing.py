"""The routes that change a bank, and the edits behind them. An edit is on disk before it is answered."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request
from starlette.exceptions import HTTPException

from memcap_ray.captioner import Captioner
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.storage import digest
from memcap_ray.data.images import NamedBytes, verify_image
from memcap_ray.memory import corrections
from memcap_ray.memory.bank import commits, edits
from memcap_ray.memory.bank.manifest import Damaged
from memcap_ray.memory.bank.removing import NotInBank
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.facts import checked_facts, parsed_facts
from memcap_ray.memory.records import checked_caption, checked_text
from memcap_ray.memory.settings import Fact
from memcap_ray.serving.access import BankToEdit
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import BANK_PROBLEMS, Unavailable, problems
from memcap_ray.serving.memory import retry_on_version_change
from memcap_ray.serving.schemas import (
    MAX_IMAGES,
    BankName,
    Corrected,
    Edit,
    Example,
    Fixes,
    Id,
    Removal,
    Removed,
    Rollback,
    Stored,
    WhichSource,
)
from memcap_ray.serving.uploads import EXAMPLE_BODY, FIXES_BODY, UPLOAD_PROBLEMS, Admission, Upload, Uploads, read_edit

Result = TypeVar("Result")

SOURCE = "examples"
WRITER_SECONDS = 2
"""How long an edit waits for a writer in another process."""
WAITING_EDITS = 16

_EDIT_PROBLEMS = {
    **BANK_PROBLEMS,
    403: "Edits are off: the bank has no token, this one can only caption, or the server cannot write to the bank.",
    503: "Another writer has the bank, too many edits wait, or a shard is not answering. It is safe to send it again.",
}
_FORM_PROBLEMS = {**UPLOAD_PROBLEMS, 400: f"{UPLOAD_PROBLEMS[400]} Or a field is missing, unknown or too long."}


class Editor:
    """Applies one bank's edits that arrive over HTTP, one at a time, and maps their errors to statuses. Thread-safe."""

    def __init__(self, engine: Engine, bank: str) -> None:
        self._engine, self._memory = engine, engine.memory(bank)
        self._location = self._memory.location
        self._captioner = Captioner(engine.model, self._memory.newest, engine.model_lock, self._memory.add)
        self._redact, self._pixel_rule = engine.config.redact, engine.model.manifest.encoder.pixels
        self._writing = threading.Lock()
        self._admission, self._turn = Admission(WAITING_EDITS, "edits"), asyncio.Lock()

    async def in_turn(self, edit: Callable[..., Result], *arguments: object) -> Result:
        """Run an edit in a thread once its turn comes. It waits in the event loop, since captions need the threads."""
        with self._admission.place():
            async with self._turn:
                return await asyncio.to_thread(edit, *arguments)

    def store(self, data: bytes, name: str | None, example: Example) -> Stored:
        # Once the request itself is known to be sound, what the bank refuses is a conflict with what it holds.
        caption, image_id = checked_caption(example.caption), checked_text("an id", example.id or "") or None
        if image_id and ("\n" in image_id or {".", ".."} & set(image_id.split("/"))):
            raise InputError(
                f"the id {image_id!r} cannot be part of a URL, so it could never be removed: choose another"
            )
        if (example.teach or example.exact) and not example.pin:
            raise InputError("`teach` and `exact` are for a correction: add pin=true")
        with self._writing:
            facts = checked_facts(parsed_facts(example.fact), self._memory.newest().bank.manifest.facts)
            verify_image(data, name or "the image", self._pixel_rule)
            data = NamedBytes(data, name)
            if example.pin:
                return self._correct(data, caption, facts, image_id, example)
            return self._add(data, caption, facts, image_id or digest(data)[:16], example.replace)

    def correct_many(self, images: list[Upload], fixes: Fixes) -> Corrected:
        if len(images) != len(fixes.caption):
            raise InputError(f"the form has {len(images)} images and {len(fixes.caption)} captions: give one for each")
        if len(fixes.facts) not in (0, len(images)):
            raise InputError(f"the form has {len(images)} images and {len(fixes.facts)} `facts`: give one for each")
        with self._writing:
            known, own_facts = self._memory.newest().bank.manifest.facts, fixes.facts or [{}] * len(images)
            shared_facts = checked_facts(parsed_facts(fixes.fact), known)
            errors = self._errors_of(images, fixes.caption, own_facts, known)
            places = [place for place, error in enumerate(errors) if error is None]
            if len(places) < len(images) and not fixes.partial:
                raise InputError("; ".join(filter(None, errors)))
            files = [NamedBytes(*images[place]) for place in places]
            captions = [fixes.caption[place] for place in places]
            facts = [shared_facts | checked_facts(own_facts[place], known) for place in places]
            options = fixes.model_dump(include={"teach", "exact", "replace"})
            stored = self._edit(lambda: self._captioner.correct_many(files, captions, facts=facts, **options))

        def for_each_image(values: list[Any], refused: Any) -> list[Any]:
            by_place = dict(zip(places, values, strict=True))
            return [] if self._redact else [by_place.get(place, refused) for place in range(len(images))]

        return Corrected(
            model=self._engine.model.fingerprint,
            bank_version=stored.bank_version,
            ids=for_each_image(stored.ids, None),
            lookalikes=for_each_image(stored.lookalikes, []),
            overlaps=for_each_image(stored.overlaps, None),
            skipped=[places[row] for row in stored.skipped],
            errors=errors,
        )

    def _errors_of(
        self, images: list[Upload], captions: list[str], facts: list[dict[str, Any]], known: list[Fact]
    ) -> list[str | None]:
        """Return why each image cannot be corrected, or None. A file that has two captions is refused both times."""
        names = [image.name or f"image {number}" for number, image in enumerate(images, 1)]

        def check(place: int) -> None:
            data, name = images[place].data, names[place]
            verify_image(data, name, self._pixel_rule)
            try:
                caption = checked_caption(captions[place])
                checked_facts(facts[place], known)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            for other, image in enumerate(images):
                if image.data == data and captions[other].strip() != caption:
                    raise InputError(f"{name}: image {other + 1} of the form is the same file, with another caption")

        errors: list[str | None] = [None] * len(images)
        for place in range(len(images)):
            try:
                check(place)
            except InputError as error:
                errors[place] = str(error)
        return errors

    def roll_back(self, to: Rollback) -> Edit:
        model = self._engine.model

        def check(newest: Bank, target: Bank) -> None:
            if to.newest not in (None, newest.version):
                raise HTTPException(409, f"the bank has moved on to version {newest.version}, so nothing was undone")
            if target.manifest.model_fingerprint != model.fingerprint:
                raise HTTPException(409, f"version {target.version} was made for another model than this server's")

        with self._writing:
            rolled = self._edit(lambda: edits.rollback(self._location, to.version, check))
        return Edit(model=model.fingerprint, bank_version=rolled.version)

    def remove(self, image_id: str, source: str | None) -> Removal:
        with self._writing:
            receipt = self._edit(lambda: self._captioner.remove([image_id], source=source))
        images = [
            Removed(
                source=image.source, id=image.id, trained_on=image.trained_on, twins=[] if self._redact else image.twins
            )
            for image in receipt.images
        ]
        return Removal(id=image_id, model=self._engine.model.fingerprint, bank_version=receipt.version, removed=images)

    def _add(self, data: bytes, caption: str, facts: dict[str, str], image_id: str, replace: bool) -> Stored:
        added = self._edit(lambda: self._captioner.add([data], [caption], [image_id], SOURCE, replace, facts))
        if added.skipped:
            raise HTTPException(409, "this image or id was removed from the bank: send replace=true to put it back")
        return Stored(id=image_id, source=SOURCE, model=self._engine.model.fingerprint, bank_version=added.version)

    def _correct(
        self, data: bytes, caption: str, facts: dict[str, str], image_id: str | None, example: Example
    ) -> Stored:
        options = example.model_dump(include={"teach", "exact"})
        correction = self._edit(lambda: self._captioner.correct(data, caption, image_id, facts=facts, **options))
        return Stored(
            id=image_id if self._redact else correction.id,  # given none, it may have taken an earlier correction's
            source=corrections.SOURCE,
            model=self._engine.model.fingerprint,
            bank_version=correction.bank_version,
            before=correction.before,
            after=correction.after,
            lookalikes=[] if self._redact else correction.lookalikes,
            overlaps=None if self._redact else correction.overlaps,
        )

    def _edit(self, edit: Callable[[], Result]) -> Result:
        with self._as_http_errors(), commits.lock_timeout(WRITER_SECONDS):
            return retry_on_version_change(edit)  # an edit that is repeated changes nothing more

    @contextmanager
    def _as_http_errors(self) -> Iterator[None]:
        self._memory.newest()  # a missing or damaged bank is no conflict
        try:
            yield
        except NotInBank:
            raise HTTPException(404, "the bank has no image with that id; nothing was removed") from None
        except Damaged as error:
            raise Unavailable(str(error)) from None
        except InputError as error:
            if self._redact:
                raise HTTPException(409, "this conflicts with a record in the bank, which is not shown") from None
            message = str(error).replace("--replace", "replace=true").replace("--source", "?source=")
            raise HTTPException(409, message) from None
        except MemcapError as error:
            raise Unavailable(str(error)) from None


def editing_routes(engine: Engine, uploads: Uploads) -> APIRouter:
    router, editor_of = APIRouter(prefix="/v1/memory"), cache(lambda name: Editor(engine, name))

    async def authorised(name: BankToEdit) -> Editor:
        if not commits.can_write(engine.memory(name).location):
            raise HTTPException(403, "edits are off: the bank is read-only")
        return editor_of(name)

    @router.post(
        "/examples",
        response_model_exclude_unset=True,
        responses=problems(
            {**_EDIT_PROBLEMS, **_FORM_PROBLEMS, 409: "The id is another image's, or the image was removed earlier."}
        ),
        openapi_extra={"requestBody": EXAMPLE_BODY},
    )
    async def add_example(
        request: Request, editor: Annotated[Editor, Depends(authorised)], bank: BankName = None
    ) -> Stored:
        """Add an image with its caption or, with `pin`, correct its caption. The edit is on disk when this answers."""
        [image], example = await read_edit(request, uploads, Example)
        return await editor.in_turn(editor.store, *image, example)

    @router.delete(
        "/examples/{id:path}",
        responses=problems(
            {
                **_EDIT_PROBLEMS,
                404: "The caller can use no such bank, or the bank has no such image.",
                409: "Several sources have this id.",
                422: "An option is unknown, or the id is too long.",
            }
        ),
    )
    async def remove_example(
        id: Id, which: Annotated[WhichSource, Query()], editor: Annotated[Editor, Depends(authorised)]
    ) -> Removal:
        """Hide an image in every version of the bank. `memcap memory compact` then erases it from the files."""
        return await editor.in_turn(editor.remove, id, which.source)

    @router.post(
        "/corrections",
        responses=problems({**_EDIT_PROBLEMS, **_FORM_PROBLEMS, 409: "The bank refuses one of them."}),
        openapi_extra={"requestBody": FIXES_BODY},
    )
    async def add_corrections(
        request: Request, editor: Annotated[Editor, Depends(authorised)], bank: BankName = None
    ) -> Corrected:
        """Correct several images' captions in one version: all of them or none, unless `partial` is set."""
        return await editor.in_turn(editor.correct_many, *await read_edit(request, uploads, Fixes, MAX_IMAGES))

    @router.post(
        "/rollback",
        responses=problems(
            {
                **_EDIT_PROBLEMS,
                409: "The version is not kept or is another model's, or `newest` is no longer the newest.",
                422: "An option is missing or unknown.",
            }
        ),
    )
    async def roll_back(to: Annotated[Rollback, Query()], editor: Annotated[Editor, Depends(authorised)]) -> Edit:
        """Publish an earlier version again. Removed images stay removed."""
        return await editor.in_turn(editor.roll_back, to)

    return router
