"""Writing each caption beside its image: a.txt for image-model trainers, or a.jpg.xmp for photo libraries."""

import errno
import posixpath
from collections.abc import Callable
from typing import Any, NamedTuple

from lxml import etree

from memcap_ray.bulk.folders import ImageFile
from memcap_ray.bulk.formats import NOT_XML, Row
from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location

Merge = Callable[[str], str]
"""Gives a field's new text from the one that it has."""

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_FIELDS = {
    "dc": etree.QName("http://purl.org/dc/elements/1.1/", "description"),
    "Iptc4xmpCore": etree.QName("http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/", "AltTextAccessibility"),
}
_EMPTY_PACKET = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF[1:-1]}"/></x:xmpmeta>'.encode()


def _edit_text(old: bytes | None, merge: Merge) -> bytes:
    """The caption is one line, since trainers read only the first."""
    try:
        text = (old or b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text; save it as UTF-8, or use --existing overwrite") from None
    first, *rest = text.strip().splitlines() or [""]
    return "".join(f"{line}\n" for line in (" ".join(merge(first).split()), *rest)).encode()


def _edit_xmp(old: bytes | None, merge: Merge) -> bytes | None:
    """Set the description and the alt text in their default language, and keep all else. None means no change."""
    try:
        parser = etree.XMLParser(resolve_entities=False)
        packet = etree.fromstring(old if old and old.strip() else _EMPTY_PACKET, parser).getroottree()
    except etree.XMLSyntaxError as error:
        raise InputError(f"it is not valid XML ({error.msg})") from None
    if (graph := next(packet.iter(f"{_RDF}RDF"), None)) is None:
        raise InputError("it is XML, but not XMP")
    if not any([_edit_field(graph, prefix, name, merge) for prefix, name in _FIELDS.items()]):  # noqa: C419
        return None
    if not old:
        etree.indent(packet, " ")
    return etree.tostring(packet, encoding="utf-8") + b"\n"


def _edit_field(graph: Any, prefix: str, name: etree.QName, merge: Merge) -> bool:
    """Edit a field, which XMP lets writers store as an attribute, as plain text or as texts by language."""
    subjects = graph.findall(f"{_RDF}Description")
    subject = next((one for one in subjects if name.text in one.attrib or one.find(name) is not None), None)
    field = None if subject is None else subject.find(name)
    items = [] if field is None else field.findall(f"*/{_RDF}li")
    default = next((one for one in items if one.get(_LANGUAGE, "x-default") == "x-default"), None)
    shown = next((one for one in (default, *items, field) if one is not None), None)
    before = (shown.text or "") if shown is not None else "" if subject is None else subject.get(name, "")
    if (after := NOT_XML.sub("\ufffd", merge(before.strip()))) == before.strip():
        return False
    if subject is None:
        about = {f"{_RDF}about": subjects[0].get(f"{_RDF}about", "") if subjects else ""}
        subject = etree.SubElement(graph, f"{_RDF}Description", about, {prefix: name.namespace})
    subject.attrib.pop(name.text, None)
    if field is None:
        field = etree.SubElement(subject, name)
    if default is None:
        field.text = None
        default = etree.Element(f"{_RDF}li", {_LANGUAGE: "x-default"})
        (field[0] if len(field) else etree.SubElement(field, f"{_RDF}Alt")).insert(0, default)
    default.text = after
    return True


class _Kind(NamedTuple):
    target: Callable[[str], str]
    edit: Callable[[bytes | None, Merge], bytes | None]


SIDECARS = {
    "txt": _Kind(lambda image: f"{posixpath.splitext(image)[0]}.txt", _edit_text),
    "xmp": _Kind(lambda image: f"{image}.xmp", _edit_xmp),
}


class Sidecars:
    """One format of sidecar file, and what to do where an image has one already."""

    def __init__(self, format: str, existing: str) -> None:
        if existing not in ("skip", "overwrite", "append"):
            raise InputError(f"--existing is skip, overwrite or append, not {existing!r}")
        self.format, self.existing = format, existing
        self.target, self._edit = SIDECARS[format]

    def is_skipped(self, image: str) -> bool:
        """Return whether no caption would change the image's sidecar, so that it needs none."""
        if self.existing != "skip" or (target := self.target(image)) == image or not Location(target).exists():
            return False
        try:
            return self.format == "txt" or self._edit(Location(target).read_bytes(), lambda old: old or "?") is None
        except InputError:  # `store` reports it
            return False

    def store(self, image: ImageFile, outcome: Row) -> Row:
        """Write the outcome's caption, if it has one. Return the outcome, or the error that writing gave."""
        if "error" in outcome:
            return outcome
        target = Location(self.target(image.location))
        try:
            if target.uri == image.location:
                raise InputError("it is the image itself")
            self._write(target, outcome["caption"])
        except (InputError, OSError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:  # which every other image would meet too
                raise
            return {"error": f"cannot write {target}: {error}"}
        return outcome

    def _write(self, target: Location, caption: str) -> None:
        def merge(old: str) -> str:
            if not old or self.existing == "overwrite":
                return caption
            if self.existing == "skip" or " ".join(old.split()).endswith(" ".join(caption.split())):
                return old  # so appending again, as after a kill, changes nothing
            return f"{old}{'' if old[-1] in '.,;:!?。，' else ','} {caption}"

        exists, is_whole = target.exists(), self.format == "txt"
        if exists and is_whole and self.existing == "skip":
            return
        old = target.read_bytes() if exists and not (is_whole and self.existing == "overwrite") else None
        if (new := self._edit(old, merge)) not in (None, old):
            assert new
            target.write_bytes(new)
