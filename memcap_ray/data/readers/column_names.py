"""The usual names of a table's columns, and recognising a header by them."""

import re
import unicodedata
from collections.abc import Sequence

from memcap_ray.data.config import ImportOptions
from memcap_ray.data.images import has_image_suffix

# As `normalise_name` spells them. The first that a table has is used.
SHOPIFY_IMAGES = ("imagesrc", "productimageurl")
URL_NAMES = ("imageurl", "url")
IMAGE_NAMES = (
    *("image", "filename", "imagepath", "imagefile", "imagefilename", "imagename", "img", "imgpath", "imgname"),
    *("filepath", "path", "file", "photo", "picture", "jpg", "png", "webp", *SHOPIFY_IMAGES, *URL_NAMES, "images"),
)
ID_NAMES = ("imageid", "imgid", "id")
SPLIT_NAMES = ("split", "subset", "partition")
EXIFTOOL_PATH = "sourcefile"
"""ExifTool's column of paths. Its FileName column lacks the folder."""
_CAPTION = re.compile(
    r"(?:image)?(caption|text|txt|comment|description|sentence|paragraph|alttext|alt|raw)(?:s|text)?\d*"
)
_PHOTO_FIELDS = ("description", "captionabstract", "imagedescription")
"""The same caption in XMP, IPTC and EXIF, in the order that photo libraries prefer."""
_PHOTO_FIELD = re.compile(rf"(?:(?:xmp\w*|iptc|exif|ifd0|mwg|composite):)*({'|'.join(_PHOTO_FIELDS)})")
_WRITTEN_BACK = re.compile(r"(memcap\d*)caption")
"""What `caption --table` calls its column in a table that has captions of its own."""
_ONLY_OURS = {"bankversion", "unfamiliar"}
_OUTPUT_COLUMNS = (
    *("image", "caption", "error", "pinned", "model", "bankversion", "confidence", "unfamiliar", "truncated"),
    *("imagechecksum", "checksum", "unsure", "evidence", "review"),
)


def normalise_name(name: str) -> str:
    """Fold a column name's case, and drop its spaces and punctuation."""
    return re.sub(r"[\s_.\-]", "", unicodedata.normalize("NFKC", name).casefold())


def names_an_image(value: object) -> bool:
    """Return whether a value is an image file's name, path or address."""
    if not isinstance(value, str):
        return False
    return has_image_suffix(value := value.strip().strip('"')) or has_image_suffix(value.partition("?")[0])


def _is_caption(key: str) -> bool:
    return bool(_CAPTION.fullmatch(key) or _WRITTEN_BACK.fullmatch(key) or _PHOTO_FIELD.fullmatch(key))


def caption_family(key: str) -> str | None:
    """Return "caption" for caption_2, "text" for texts, and so on. None if captions do not go by such a name."""
    return match[1] if (match := _CAPTION.fullmatch(key)) else None


def photo_fields(names: Sequence[str]) -> list[int]:
    """Return the columns that hold a photo's description, the preferred first, if ExifTool wrote the table."""
    matches = ((index, _PHOTO_FIELD.fullmatch(normalise_name(name))) for index, name in enumerate(names))
    fields = {index: match[1] for index, match in matches if match}
    has_its_names = "captionabstract" in fields.values() or any(name.endswith("ImageDescription") for name in names)
    if not has_its_names and EXIFTOOL_PATH not in map(normalise_name, names):
        return []
    return sorted(fields, key=lambda index: _PHOTO_FIELDS.index(fields[index]))


def own_prefixes(names: Sequence[str]) -> list[str]:
    """Return the prefix of memcap's columns, for each time that it added them to this table."""
    keys = list(map(normalise_name, names))
    prefixes = [match[1] for key in keys if (match := _WRITTEN_BACK.fullmatch(key))]
    return prefixes if _ONLY_OURS.isdisjoint(keys) else ["", *prefixes]


def is_own_table(names: Sequence[str]) -> bool:
    return bool(own_prefixes(names))


def own_columns(names: Sequence[str]) -> set[int]:
    ours = {prefix + column for prefix in own_prefixes(names) for column in _OUTPUT_COLUMNS}
    return {index for index, name in enumerate(names) if normalise_name(name) in ours}


def could_be_taken_for(name: str, columns: Sequence[str]) -> bool:
    """Return whether a reader would take a column for one of `columns`, or for a sibling of one called caption."""
    key = normalise_name(name)
    return ("caption" if caption_family(key) == "caption" else key) in map(normalise_name, columns)


def caption_names(names: Sequence[str], options: ImportOptions) -> list[str]:
    """Return the names that a flag gives for captions, or that captions usually have."""
    flagged = set(map(normalise_name, options.caption_column or ()))
    return [name for name in names if (key := normalise_name(name)) in flagged or _is_caption(key)]


def is_header(names: Sequence[str], options: ImportOptions, below: Sequence[object] = ()) -> bool:
    """Return whether there is a caption column, and an image or id column: by its name, or by the cells `below`."""
    flagged = (normalise_name(name) for name in (options.image_column, options.id_column) if name)
    has_named_image = set(map(normalise_name, names)) & {*IMAGE_NAMES, *ID_NAMES, EXIFTOOL_PATH, *flagged}
    has_images_below = len(names) > 1 and not any(map(names_an_image, names)) and any(map(names_an_image, below))
    lacks_captions = options.NEEDS_CAPTIONS and not caption_names(names, options)
    return not lacks_captions and bool(has_named_image or has_images_below)


def no_header_message(names: Sequence[str], options: ImportOptions) -> str:
    if not options.NEEDS_CAPTIONS:
        return f"expected an image column, but found {listed(names)}; name it with --image-column"
    return (
        f"expected an image column and a caption column, but found {listed(names)}; name them with --image-column "
        "and --caption-column (in a run, data.image_column and data.caption_column)"
    )


def listed(names: Sequence[str]) -> str:
    shown = [f"{name.strip()!r:.80}" for name in names if name.strip()]
    if not shown:
        return "nothing"
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "")
