"""Readers for images with a caption file of the same name (a sidecar): in a folder, or in a WebDataset tar."""

import io
import json
import lzma
import posixpath
import tarfile
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memcap_ray.data.dataset import SPELLINGS
from memcap_ray.data.images import MAX_BYTES, TOO_MANY_BYTES, has_image_suffix
from memcap_ray.data.readers.annotations import MAX_LINE, AnnotationFile, Row
from memcap_ray.data.readers.columns import Columns, is_header

_NOT_CAPTIONS = ("readme", "license", "licence")


@dataclass
class Sample:
    """The files that share one name."""

    images: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    fields: str | None = None
    """Its JSON file."""


def samples(paths: Iterable[str]) -> list[Sample]:
    """Group paths by name: a.jpg goes with a.txt, a.caption or a.jpg.txt, in any letter case of the extension."""
    found: dict[str, Sample] = {}
    for path in paths:
        stem, suffix = posixpath.splitext(unicodedata.normalize("NFC", path))
        if has_image_suffix(path):
            found.setdefault(stem, Sample()).images.append(path)
        elif suffix.lower() in (".txt", ".caption") and posixpath.basename(stem).lower() not in _NOT_CAPTIONS:
            found.setdefault(stem, Sample()).texts.append(path)
        elif suffix.lower() == ".json":
            found.setdefault(stem, Sample()).fields = path
    for stem in [stem for stem, sample in found.items() if has_image_suffix(stem) and not sample.images]:
        owner = found.get(posixpath.splitext(stem)[0], Sample())
        for image in [image for image in owner.images if unicodedata.normalize("NFC", image) == stem]:
            owner.images.remove(image)
            found[stem].images.append(image)
            found[stem].texts[:0], owner.texts = owner.texts, owner.texts if owner.images else []
    return [sample for sample in found.values() if sample.images or sample.texts]


def read_sidecars(folder: AnnotationFile) -> Iterator[Row]:
    """Read the images that have a caption file. A top folder called train, val or test gives the split."""
    for sample in samples(folder.location.walk()):
        captions = []
        for text in sample.texts if sample.images else ():
            part = AnnotationFile(folder.location / text, folder.options)
            part.notes, lines = folder.notes, list(part.lines())
            data = (folder.location / sample.fields).read_bytes() if sample.fields and len(lines) > 1 else b""
            captions += _captions(part, lines, data)
        for image in sample.images:
            top, slash, _ = image.partition("/")
            split = SPELLINGS.get(top.lower()) if slash else None
            yield folder.row(image, unicodedata.normalize("NFC", image), image, captions, split)
        if not sample.images:
            yield _orphan(folder, sample)


def _captions(file: AnnotationFile, lines: list[tuple[str, str]], fields: bytes) -> list[str]:
    """Return a caption for each line, or one for them all: on request, or where the sample's JSON has it as one."""
    if len(lines) > 1:
        whole = " ".join(line for _, line in lines)
        if file.options.join or (file.options.join is None and whole.split() in _texts(fields)):
            lines = [(lines[0][0], whole)]
        elif file.options.join is None:
            file.notes["Caption files of several lines, each line taken as a caption (--join reads a file as one)"] += 1
    return [file.caption(place, line, html=True) for place, line in lines]


def _texts(fields: bytes) -> list[list[str]]:
    """Return the words of each text in a JSON object."""
    try:
        return [value.split() for value in json.loads(fields).values() if isinstance(value, str)]
    except (ValueError, AttributeError, RecursionError):
        return []


def read_webdataset(file: AnnotationFile) -> Iterator[Row]:
    try:
        with file.location.open() as stream, tarfile.open(fileobj=stream) as tar:
            members = {posixpath.normpath(one.name): one for one in tar if one.isfile() or one.islnk()}
            # tarfile takes a cut between two members for the end.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
            visible = (name for name in members if not posixpath.basename(name).startswith("."))
            for sample in samples(visible):
                yield from _tar_rows(file, tar, members, sample) if sample.images else [_orphan(file, sample)]
    except (tarfile.TarError, OSError, EOFError, KeyError, zlib.error, lzma.LZMAError) as error:
        raise file.error("", f"not a readable tar file: {' '.join(str(error).split())}") from None


def _tar_rows(
    file: AnnotationFile, tar: tarfile.TarFile, members: dict[str, tarfile.TarInfo], sample: Sample
) -> Iterator[Row]:
    contents = {}
    names = [*sample.images, *sample.texts, *filter(None, [sample.fields])]
    for name in sorted(names, key=lambda name: members[name].offset):  # a compressed tar is slow to go back in
        if name not in sample.images and members[name].size > MAX_LINE:
            raise file.error(name, f"it has {members[name].size:,} bytes, and the limit for text is {MAX_LINE:,}")
        if members[name].size <= MAX_BYTES and (member := tar.extractfile(members[name])):
            contents[name] = member.read()

    fields = _fields(file, sample.fields, contents[sample.fields]) if sample.fields else {}
    options = file.options.model_copy(
        update={"image_column": "__image__", "id_column": file.options.id_column or "__key__"}
    )
    verbatim = False
    if sample.texts or not is_header([*fields, "__image__"], options):
        fields["txt"], verbatim = [], not options.caption_column
        for text in sample.texts:
            lines = [(text, line) for line in file.decoded(io.BytesIO(contents[text]), f"{text}, ") if line.strip()]
            fields["txt"] += _captions(file, lines, contents.get(sample.fields or "", b""))
        options = options.model_copy(update={"caption_column": options.caption_column or ("txt",)})
    reader = AnnotationFile(file.location, options)
    reader.notes = file.notes
    for image in sample.images:
        cells = {**fields, "__key__": posixpath.splitext(image)[0], "__image__": contents.get(image, b"")}
        columns = Columns(reader, image, list(cells), [list(cells.values())])
        columns.verbatim = verbatim
        row = columns.row(image, list(cells.values()))._replace(file=file, image=image)
        yield row if image in contents else row._replace(pixels=None, fault=f"{file}, {image}: {TOO_MANY_BYTES}")


def _fields(file: AnnotationFile, name: str, data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads("".join(file.decoded(io.BytesIO(data), f"{name}, ")))
    except (ValueError, RecursionError) as error:
        raise file.error(name, f"not valid JSON: {error}") from None
    return fields if isinstance(fields, dict) else {}


def _orphan(file: AnnotationFile, sample: Sample) -> Row:
    """Make a faulty row for a caption file that has no image."""
    text = sample.texts[0]
    return file.row(text, None, text)._replace(fault=f"{file}, {text}: there is no image of the same name")
