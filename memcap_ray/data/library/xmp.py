"""Reading and editing a few fields of an XMP packet, and leaving all else in it as it is."""

from typing import Any

from lxml import etree

from memcap_ray.core.errors import InputError

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NAMESPACES = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
}
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF[1:-1]}"/></x:xmpmeta>'.encode()

DESCRIPTION = "dc:description"
ALT_TEXT = "Iptc4xmpCore:AltTextAccessibility"
KEYWORDS = "dc:subject"
"""Its text here has a keyword on each line."""
EXIF_DESCRIPTION = "tiff:ImageDescription"


class Packet:
    """An XMP packet. A writer may store a field as an attribute, as plain text, or as a list of texts by language."""

    def __init__(self, data: bytes) -> None:
        is_utf16 = b"\0" in data[:4]
        if not is_utf16:  # stripping its bytes would cut a character in half
            data = data.strip()
        self._is_new = not data.removeprefix(b"\xef\xbb\xbf")
        try:
            root = etree.fromstring(_EMPTY if self._is_new else data, etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise InputError(f"it is not valid XML ({error.msg})") from None
        self._tree = root.getroottree()
        self._graph: Any = next(root.iter(f"{_RDF}RDF"), None)
        if self._graph is None:
            raise InputError("it is XML, but not XMP")

    def to_bytes(self) -> bytes:
        if self._is_new:
            etree.indent(self._tree, " ")
        return bytes(etree.tostring(self._tree, encoding="utf-8")) + b"\n"

    @property
    def is_empty(self) -> bool:
        return not any(len(subject) or set(subject.attrib) - {f"{_RDF}about"} for subject in self._graph)

    def get(self, field: str) -> str:
        """Return the field's text in the default language or, failing that, in any."""
        name, subject = self._find(field)
        if subject is None:
            return ""
        if (element := subject.find(name)) is None:
            return str(subject.get(name)).strip()
        items = sorted(element.findall(f"*/{_RDF}li"), key=lambda item: not _is_default(item)) or [element]
        texts = [text for item in items if (text := (item.text or "").strip())]
        return "\n".join(texts if field == KEYWORDS else texts[:1])

    def set(self, field: str, text: str) -> None:
        """Replace the field's text in the default language, or all the keywords. Empty text takes it out."""
        name, subject = self._find(field)
        if subject is None:
            subject = self._new_subject(field.partition(":")[0])
        subject.attrib.pop(name, None)
        if (element := subject.find(name)) is None:
            element = etree.SubElement(subject, name)
        element.text = None
        if (items := element.find("*")) is None:
            items = etree.SubElement(element, f"{_RDF}Bag" if field == KEYWORDS else f"{_RDF}Alt")
        if field == KEYWORDS:
            del items[:]
            for keyword in text.splitlines():
                etree.SubElement(items, f"{_RDF}li").text = keyword
        else:
            _set_default(items, text)
        if not len(items):
            subject.remove(element)

    def _find(self, field: str) -> tuple[str, Any]:
        """Return the field's full name, and the rdf:Description that holds it, if one does."""
        prefix, _, local_name = field.partition(":")
        name = f"{{{_NAMESPACES[prefix]}}}{local_name}"
        subjects = self._graph.findall(f"{_RDF}Description")
        holders = (subject for subject in subjects if name in subject.attrib or subject.find(name) is not None)
        return name, next(holders, None)

    def _new_subject(self, prefix: str) -> Any:
        first = self._graph.find(f"{_RDF}Description")
        about = "" if first is None else first.get(f"{_RDF}about", "")
        return etree.SubElement(
            self._graph, f"{_RDF}Description", {f"{_RDF}about": about}, {prefix: _NAMESPACES[prefix]}
        )


def _is_default(item: Any) -> bool:
    return bool(item.get(_LANGUAGE, "x-default") == "x-default")


def _set_default(items: Any, text: str) -> None:
    if (old := next(filter(_is_default, items.findall(f"{_RDF}li")), None)) is not None:
        items.remove(old)
    if text:
        default = etree.Element(f"{_RDF}li", {_LANGUAGE: "x-default"})
        default.text = text
        items.insert(0, default)
