"""Text that stands where a caption would, and is none: a dash, or what a camera or a program writes on every photo."""

import re

import regex

GAP_MARK = "[?]"
"""Stands for unsure words. A caption that has it is unfinished, and is never learnt from."""

_MEANINGFUL = regex.compile(r"[\p{L}\p{N}\p{So}\p{Extended_Pictographic}]")
# The letter case matters: "Olympus digital camera" may be a shop's title.
_CAMERA_TEXT = re.compile(
    r"(?:OLYMPUS|(?:KONICA )?MINOLTA|SAMSUNG|SANYO|EPSON) DIGITAL CAMERA|SONY DSC|SAMSUNG (?:CAMERA PICTURES|CSC)"
    r"|KODAK Digital Still Camera|Exif_JPEG_\w+|DCIM[\\/]\d{3}\w+(?:[\\/][\w.]*)?"
    r"|<(?:Digimax|KENOX|Samsung|VLUU) [^>]*>"
    r"|Created with (?:The )?GIMP|Processed with VSCO(?:cam)?(?: with .{1,20} preset)?"
)
# These could be somebody's words in a table, but not in a photo's own description.
_DEVICE_TEXT = re.compile(
    r"DIGITAL CAMERA|SAMSUNG|default|Screenshot"
    r"|(?:bt[fhmry]|c[ao]f|dav|dig|edf|fbt|hdr|mde|nor|ptr|rbt|sdr|oznor)(?:_\w+)?"
    r'|\{"shape": .*|ImageJ=.*|<\?xml .*',
    re.DOTALL,
)


def is_unfinished(caption: str, wants_gaps: bool = False) -> bool:
    """Return whether a caption is empty, or has a gap that the user did not ask to see."""
    return not caption or (GAP_MARK in caption and not wants_gaps)


def without_gaps(caption: str) -> str:
    return " ".join(caption.replace(GAP_MARK, " ").split()) if GAP_MARK in caption else caption


def is_caption(text: str) -> bool:
    """Return whether the text has a letter, a digit or an emoji, and is not a camera's default."""
    return (text[:1].isalnum() or bool(_MEANINGFUL.search(text))) and not _CAMERA_TEXT.fullmatch(text.strip())


def is_description(text: str) -> bool:
    """As `is_caption`, for a field of a photo's metadata, which phones and scanners also fill with their own codes."""
    return is_caption(text) and not _DEVICE_TEXT.fullmatch(text.strip())
