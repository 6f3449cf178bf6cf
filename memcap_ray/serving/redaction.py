"""An answer without the bank's records. It lists what may stay, so a new kind of evidence is hidden by default."""

from typing import Any


def redacted(caption: dict[str, Any]) -> dict[str, Any]:
    """Takes what `Caption.to_dict` gives."""
    shown = {"caption": caption["caption"]}
    for key in ("words", "ends"):
        if key in caption:
            shown[key] = [_word(word) for word in caption[key]]
    if "pinned" in caption:
        shown["pinned"] = {"id": None, **_only(caption["pinned"], "similarity", "threshold")}
    return shown


def _word(word: dict[str, Any]) -> dict[str, Any]:
    # Even a neighbour's next word is a piece of someone's caption, so none of a neighbour stays.
    tokens = [
        {**_only(token, "token", "p", "p_model", "p_memory", "weight", "temperature"), "neighbours": []}
        for token in word["tokens"]
    ]
    return {**_only(word, "word", "sentence", "regions"), "tokens": tokens}


def _only(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: fields[key] for key in keys}
