"""Finding the caption in what a chat model says: not its reasoning, its preamble, its quotes or its offer of more.

The phrases that are recognised are English, as the prompt around the examples is.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

_REASONING_NAMES = "think|thinking|thought|reasoning"
_REASONING_START = re.compile(rf"<(?:{_REASONING_NAMES})>|\[THINK\]|◁think▷", re.IGNORECASE)
_REASONING_END = re.compile(rf"</(?:{_REASONING_NAMES})>|\[/THINK\]|◁/think▷", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"</?(?:answer|caption)>|<\|(?:begin|end)_of_box\|>", re.IGNORECASE)
_FENCED = re.compile(r"```(?:\w*\n)?(.*?)(?:```|$)", re.DOTALL)
_KINDS = "caption|title|description|alt[- ]text|answer|tags|option"
_OPENINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?:sure|certainly|of course|okay|ok|absolutely)(?: thing)?[!,.]\s+",
        rf"(?:here(?: is|['’]s| are)|based on|below is)\b[^:\n]{{0,120}}?\b(?:{_KINDS})s?\b[^:\n]{{0,120}}:\s*",
        r"here you go[:!.]\s*",
        rf"[#*_ ]*(?:(?:the|a|my|final|suggested|short|image|photo|product) ){{0,3}}(?:{_KINDS})(?: \d)?"
        r"(?: for (?:this|the) \w+)?(?: is| could be| would be)?[*_]*:[*_]*\s*",
        r"(?:[-*•>]|1[.)]|#+) +",
    )
]
_AFTERWORD = re.compile(
    r"\n\s*(?:[(*_]*(?:let me know|would you like|do you want|i hope|hope this|feel free|if you(?:['’]d| would) like"
    r"|note:|explanation:|this (?:caption|title)|alternatively|option 2)|---)",
    re.IGNORECASE,
)
_NEXT_ITEM = re.compile(r"\n\s*(?:[-*•]|2[.)]) +")
_WRAPPERS = ("****", "__", '""', "“”", "«»", "''", "‘’", "``", "**")
_REFUSAL = re.compile(
    r"(?:(?:i['’]m|i am) sorry|sorry|i apologi[sz]e|unfortunately|as an ai[\w ]*)?[,. ]*(?:but )?"
    r"i(?: can['’]?t| cannot| can not| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to)"
    r" (?:help|assist|provide|describe|caption|identify|comply|fulfil|process|view|analy[sz]e|generate|create|write"
    r"|do that|see (?:the|an|any) image)",
    re.IGNORECASE,
)


def has_reasoning(reply: str) -> bool:
    return bool(_REASONING_START.search(reply) or _REASONING_END.search(reply))


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.match(text))


def caption_in(reply: str, house_style: Sequence[str] = ()) -> str:
    """Return the caption alone. An opening or a wrapping that one of the `house_style` texts has is part of it."""
    text = _REASONING_START.split(_REASONING_END.split(reply)[-1])[0]
    text = _ANSWER_TAG.sub("", text)
    if fenced := _FENCED.search(text):
        text = fenced[1]
    text = _AFTERWORD.split(_from_json(text.strip()))[0].strip()
    while (shorter := _unwrapped(_without_opening(text, house_style), house_style)) != text:
        text = shorter
    lines = (" ".join(line.split()) for line in text.splitlines())
    separator = "\n" if any("\n" in example for example in house_style) else " "
    return "".join(filter(_is_text, separator.join(filter(None, lines))))


def _is_text(character: str) -> bool:
    """Control characters could drive a terminal, and a lone surrogate cannot be written to a file."""
    is_control = character < " " or "\x7f" <= character <= "\x9f"
    return character == "\n" or not (is_control or "\ud800" <= character <= "\udfff")


def _from_json(text: str) -> str:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        value = value.get("caption") if isinstance(value, dict) else value
        return value if isinstance(value, str) and text.startswith("{") else text
    return text


def _without_opening(text: str, house_style: Sequence[str]) -> str:
    for pattern in _OPENINGS:
        opening = pattern.match(text)
        if opening and not any(example.lower().startswith(opening[0].lower().strip()) for example in house_style):
            rest = text[opening.end() :]
            is_list = pattern is _OPENINGS[-1]  # of several captions to choose from
            return (_NEXT_ITEM.split(rest)[0] if is_list else rest).strip()
    return text


def _unwrapped(text: str, house_style: Sequence[str]) -> str:
    for marks in _WRAPPERS:
        left, right = marks[: len(marks) // 2], marks[len(marks) // 2 :]
        if not text.startswith(left) or any(_is_wrapped(example, left, right) for example in house_style):
            continue
        if marks == '""':
            with suppress(ValueError):  # as the prompt quotes its examples
                return str(json.loads(text)).strip()
        for candidate in (text, text.removesuffix("."), text.partition("\n")[0].strip()):
            if _is_wrapped(candidate, left, right):
                return candidate[len(left) : -len(right)].strip()
        if marks in ('""', "“”") and right not in text[1:]:  # it was cut off before the closing mark
            return text[1:].strip()
    return text


def _is_wrapped(text: str, left: str, right: str) -> bool:
    inner = text[len(left) : -len(right)]
    inner = re.sub(r"(?<=\w)['’](?=\w)", "", inner)  # an apostrophe closes nothing
    return len(text) >= len(left + right) and text.startswith(left) and text.endswith(right) and right not in inner
