"""The routes that help a client to give facts: which ones a bank knows, and what a table says of them.

A token that can only caption may use both, since it may give facts.
"""

import asyncio
import io
import re
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from fastapi import APIRouter, Request

from memcap_ray.core.errors import InputError
from memcap_ray.data.listings import uncaptioned_file
from memcap_ray.data.readers.column_names import listed, normalise_name
from memcap_ray.data.readers.facts import in_agreement, without_blanks
from memcap_ray.data.readers.formats import read_rows
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.finishing import unsure_mode
from memcap_ray.memory.bank.manifest import BankManifest
from memcap_ray.memory.facts import known_facts
from memcap_ray.memory.settings import Fact
from memcap_ray.serving.access import Admitted, Caller, Right
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.errors import BAD_BANK, BANK_PROBLEMS, problems
from memcap_ray.serving.schemas import BankFacts, BankName, FactTable, ImageFacts
from memcap_ray.serving.uploads import TABLE_BODY, UPLOAD_PROBLEMS, Admission, Uploads

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_ROWS = 100_000
MAX_UNPACKED_BYTES = 64 * 2**20
_WAITING_TABLES = 4
_WITHOUT_FLAGS = {
    r", or name the file's encoding with --encoding.*": "",
    r"(name it|choose) with --image-column.*": "call the right one “image”",
    r"choose (one )?with --sheet.*": "save the right one as CSV",
}
"""The readers' advice names flags of the command line, which a request does not have."""


def fact_routes(engine: Engine, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/v1/facts")
    admission, one_at_a_time = Admission(_WAITING_TABLES, "tables"), asyncio.Lock()

    def manifest_of(caller: Caller, bank: str | None) -> BankManifest:
        return engine.memory(caller.bank(bank, Right.CAPTION)).newest().bank.manifest

    @router.get("", responses=problems({**BANK_PROBLEMS, 503: f"The {BAD_BANK}"}))
    def list_facts(caller: Admitted, bank: BankName = None) -> BankFacts:
        """The facts that the bank's captions use, and whether it leaves out unsure words."""
        manifest = manifest_of(caller, bank)
        return BankFacts(facts=manifest.facts, omits_unsure=unsure_mode(DecodeConfig(), manifest) == "omit")

    table_problems = {
        **UPLOAD_PROBLEMS,
        **BANK_PROBLEMS,
        400: f"The table cannot be read, has more than {MAX_ROWS:,} rows, or has no column of the bank's facts.",
        503: f"Too many tables wait, or the {BAD_BANK}",
    }

    @router.post("/table", responses=problems(table_problems), openapi_extra={"requestBody": TABLE_BODY})
    async def read_table(request: Request, caller: Admitted, bank: BankName = None) -> FactTable:
        """Read each image's facts from a CSV, TSV or xlsx table. Nothing is stored, and no image is looked for."""
        manifest = await asyncio.to_thread(manifest_of, caller, bank)
        data = await uploads.receive(request)
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise InputError("send the table itself as the body (curl --data-binary @stock.csv)")
        with admission.place():
            async with one_at_a_time:
                return await asyncio.to_thread(facts_in_table, data, manifest.facts)

    return router


def facts_in_table(data: bytes, known: Sequence[Fact]) -> FactTable:
    """Read a table as `memcap caption --table` does."""
    if not known:
        raise InputError("the bank has no facts: `memcap run auto` finds them in a table's columns")
    format = _format_of(data)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table")).write_bytes(data)
        file = uncaptioned_file(str(path))
        try:
            rows = list(islice(read_rows(file, format), MAX_ROWS + 1))
        except InputError as error:
            message = str(error).replace(str(file), "the table")
            for advice, instead in _WITHOUT_FLAGS.items():
                message = re.sub(advice, instead, message)
            raise InputError(message) from None
    if len(rows) > MAX_ROWS:
        raise InputError(f"the table has more than {MAX_ROWS:,} rows: split it")

    columns = set(map(normalise_name, file.other_columns))
    given = [fact.name for fact in known if normalise_name(fact.name) in columns]
    if not given:
        names = listed([fact.name for fact in known])
        raise InputError(f"the table has no column that is named as one of the bank's facts, which are {names}")
    by_image: dict[str, dict[str, str]] = {}
    for row in (row for row in rows if row.image):
        by_image[row.image] = in_agreement(by_image.get(row.image, {}), known_facts(row.facts or {}, known))
    images = [ImageFacts(image=image, facts=without_blanks(facts)) for image, facts in by_image.items()]
    return FactTable(columns=given, images=images)


def _format_of(data: bytes) -> str:
    """Tell a workbook from text. The other formats are not tried, since some of them read the files beside them."""
    if not data.startswith(b"PK\3\4"):
        return "csv"
    try:
        unpacked = sum(member.file_size for member in ZipFile(io.BytesIO(data)).infolist())
    except BadZipFile:
        return "xlsx"  # whose reader says that it is damaged
    if unpacked > MAX_UNPACKED_BYTES:
        raise InputError(f"the workbook unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB: save it as CSV")
    return "xlsx"
