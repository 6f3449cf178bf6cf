"""What is particular to the product exports of Shopify and WooCommerce."""

import re
from collections.abc import Iterable, Iterator

from memcap_ray.data.readers.columns import Columns

_WOOCOMMERCE_TYPE = re.compile(r"(?:simple|variable|variation|grouped|external)(?:, (?:downloadable|virtual))*")
_ESCAPED_BREAK = re.compile(r"\\(\\?)n")


def photos_of_products(columns: Columns, records: Iterable[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """Copy each Shopify product's texts, which only one of its rows has, to all its photos. Drop rows with no photo."""
    assert columns.product is not None and columns.image is not None
    padded = [(place, cells + [""] * (len(columns.names) - len(cells))) for place, cells in records]
    own = [
        index for index in (*columns.captions, columns.split) if index is not None and "alt" not in columns.keys[index]
    ]
    shared = [*own, *(index for index in columns.facts.names if not columns.keys[index].startswith("image"))]
    texts = {
        (cells[columns.product], index): cells[index] for _, cells in padded for index in shared if cells[index].strip()
    }
    pictured = {cells[columns.product] for _, cells in padded if cells[columns.image].strip()}
    if unpictured := {product for product, index in texts if index in own} - pictured:
        columns.file.notes["Products left out for having no photo"] += len(unpictured)
    variants = [index for index, key in enumerate(columns.keys) if key.startswith("variantimage")]
    shown = {cells[columns.image].strip() for _, cells in padded}
    if others := {cells[index].strip() for _, cells in padded for index in variants} - shown - {""}:
        columns.file.notes["Photos left out because only a variant names them"] += len(others)
    for place, cells in padded:
        if cells[columns.image].strip():
            for index in shared:
                cells[index] = cells[index].strip() or texts.get((cells[columns.product], index), "")
            yield place, cells


def is_woocommerce(columns: Columns) -> bool:
    """Recognise WooCommerce's export. Its headings may be translated, but the product types in column 2 are not."""
    types = [row[1] for row in columns.sample if len(row) > 1 and row[1]]
    has_types = 2 * sum(bool(_WOOCOMMERCE_TYPE.fullmatch(str(cell))) for cell in types) > len(types)
    return has_types or not {"regularprice", "visibilityincatalog"}.isdisjoint(columns.keys)


def with_line_breaks(cell: str) -> str:
    """Undo WooCommerce's escapes. It writes a line break as a backslash and an n, and doubles a real backslash."""
    return _ESCAPED_BREAK.sub(lambda escape: r"\n" if escape[1] else "\n", cell) if "\\" in cell else cell
