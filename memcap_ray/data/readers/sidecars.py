"""Readers for images that carry their own captions: a folder of photos and their sidecars, or a WebDataset tar."""

import io
import json
import lzma
import posixpath
import tarfile
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.images import MAX_BYTES, TOO_MANY_BYTES
from memcap_ray.data.library.existing import TEXT, ExistingText, Library, UnreadableSidecar
from memcap_ray.data.library.names import FolderListing, PassedOver
from memcap_ray.data.readers.annotations import MAX_LINE, AnnotationFile, Row
from memcap_ray.data.readers.column_names import is_header
from memcap_ray.data.readers.columns import Columns
from memcap_ray.text.words import EXCLAMATIONS, FULL_STOPS

_UNCHECKED = "Captions that memcap wrote beside their images, and that nobody has changed"
_WRAPPED_FROM = 40
"""No editor wraps lines that are shorter than this."""


def read_sidecars(folder: AnnotationFile) -> Iterator[Row]:
    """Read each photo's existing caption. A top folder called train, val or test gives the split."""
    passed_over = PassedOver()
    listing = FolderListing(passed_over.without_clutter(folder.location.walk()))
    passed_over.report(str(folder))

    def read_text(file: Location) -> str:
        return "".join(AnnotationFile(file, folder.options).all_lines())

    library = Library(folder.location, listing, read_text)
    for image in listing.images:
        top, slash, _ = image.partition("/")
        split = SPELLINGS.get(top.lower()) if slash else None
        row = folder.row(image, unicodedata.normalize("NFC", image), image, (), split)
        try:
            for stored in library.captions(image):
                row.captions.extend(_captions_in(folder, stored, listing.fields(image)))
        except UnreadableSidecar as error:
            row = row._replace(lacking=str(error))
        yield row
    yield from (_orphan(folder, text) for text in listing.orphans)


def _captions_in(folder: AnnotationFile, stored: ExistingText, fields: str | None) -> list[str]:
    file = AnnotationFile(folder.location / stored.file, folder.options)
    file.notes = folder.notes
    if not stored.theirs:
        file.notes[_UNCHECKED] += 1
    if stored.field != TEXT:
        try:
            return [file.caption("its description", stored.text, html=True)]
        except InputError as error:  # one odd photo must not stop a whole library
            raise UnreadableSidecar(str(error)) from None
    lines = [(f"line {number}", line) for number, line in enumerate(stored.text.splitlines(), 1) if line.strip()]
    return _captions(file, lines, (folder.location / fields).read_bytes() if fields and len(lines) > 1 else b"")


def _captions(file: AnnotationFile, lines: list[tuple[str, str]], fields: bytes) -> list[str]:
    """Return a caption for each line, or one for them all.

    Unless `--join` or `--no-join` decides, the lines are one caption if a sentence runs on from one to the next, or if
    the image's JSON `fields` hold them as one text.
    """
    if len(lines) > 1:
        texts = [line.strip() for _, line in lines]
        whole = " ".join(texts)
        join = file.options.join
        if join is None:
            join = _is_wrapped(texts) or whole.split() in _texts(fields)
        if join:
            lines = [(lines[0][0], whole)]
        elif file.options.join is None:
            file.notes["Caption files of several lines, each line taken as a caption (--join reads a file as one)"] += 1
    return [file.caption(place, line, html=True) for place, line in lines]


def _is_wrapped(lines: list[str]) -> bool:
    """Return whether these are punctuated sentences, of which one is broken across two lines."""
    stops = (*FULL_STOPS, *EXCLAMATIONS)
    is_prose = lines[0][0].isupper() and lines[-1].endswith(stops)
    return is_prose and any(
        len(line) >= _WRAPPED_FROM and not line.endswith(stops) and following[0].islower()
        for line, following in pairwise(lines)
    )


def _texts(fields: bytes) -> list[list[str]]:
    """Return the words of each text in a JSON object."""
    try:
        return [value.split() for value in json.loads(fields).values() if isinstance(value, str)]
    except (ValueError, AttributeError, RecursionError):
        return []


def read_webdataset(file: AnnotationFile) -> Iterator[Row]:
    try:
        with file.location.open() as stream, tarfile.open(fileobj=stream) as tar:
            members = {posixpath.normpath(member.name): member for member in tar if member.isfile() or member.islnk()}
            # tarfile takes a file that is cut between two members for a whole one, so look for the end marker.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
            listing = FolderListing(name for name in members if not posixpath.basename(name).startswith("."))
            yield from (_tar_row(file, tar, members, listing, image) for image in listing.images)
            yield from (_orphan(file, text) for text in listing.orphans)
    except (tarfile.TarError, OSError, EOFError, KeyError, zlib.error, lzma.LZMAError) as error:
        raise file.error("", f"not a readable tar file: {' '.join(str(error).split())}") from None


def _tar_row(
    file: AnnotationFile, tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo], listing: FolderListing, image: str
) -> Row:
    contents = {}
    texts, json_file = listing.texts(image), listing.fields(image)
    names = [image, *texts, *filter(None, [json_file])]
    for name in sorted(names, key=lambda name: members[name].offset):  # a compressed tar is slow to go back in
        if name != image and members[name].size > MAX_LINE:
            raise file.error(name, f"it has {members[name].size:,} bytes, and the limit for text is {MAX_LINE:,}")
        if members[name].size <= MAX_BYTES and (member := tar.extractfile(members[name])):
            contents[name] = member.read()

    fields = _fields(file, json_file, contents[json_file]) if json_file else {}
    # Its JSON is mostly the downloader's log, so only the fields that are named are facts.
    options = file.options.model_copy(
        update={
            "image_column": "__image__",
            "id_column": file.options.id_column or "__key__",
            "facts": file.options.facts or (),
        }
    )
    verbatim = False
    if texts or not is_header([*fields, "__image__"], options):
        fields["txt"], verbatim = [], not options.caption_column
        for text in texts:
            lines = [(text, line) for line in file.decoded(io.BytesIO(contents[text]), f"{text}, ") if line.strip()]
            fields["txt"] += _captions(file, lines, contents.get(json_file or "", b""))
        options = options.model_copy(update={"caption_column": options.caption_column or ("txt",)})
    reader = AnnotationFile(file.location, options)
    reader.notes, reader.other_columns = file.notes, file.other_columns
    cells = {**fields, "__key__": posixpath.splitext(image)[0], "__image__": contents.get(image, b"")}
    columns = Columns(reader, image, list(cells), [list(cells.values())])
    columns.verbatim = verbatim
    row = columns.row(image, list(cells.values()))._replace(file=file, image=image)
    return row if image in contents else row._replace(pixels=None, fault=f"{file}, {image}: {TOO_MANY_BYTES}")


def _fields(file: AnnotationFile, name: str, data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads("".join(file.decoded(io.BytesIO(data), f"{name}, ")))
    except (ValueError, RecursionError) as error:
        raise file.error(name, f"not valid JSON: {error}") from None
    return fields if isinstance(fields, dict) else {}


def _orphan(file: AnnotationFile, text: str) -> Row:
    """Make a faulty row for a caption file that has no image."""
    return file.row(text, None, text)._replace(fault=f"{file}, {text}: there is no image of the same name")
