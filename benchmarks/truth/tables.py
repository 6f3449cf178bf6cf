"""The cells' results as tables."""

from typing import Any

Results = dict[tuple[str, int], dict[str, Any]]
"""By the cell's name and its number of examples."""
_SYSTEMS = {
    "facts, omit": "With facts",
    "facts, keep": "With facts, `--unsure keep`",
    "photo, omit": "Photo alone",
    "photo, keep": "Photo alone, `--unsure keep`",
    "pasting": "Control: pasting the facts",
    "copying": "Control: copying",
    "lora": "Control: LoRA",
}


def systems(results: Results) -> list[list[str]]:
    rows = [["Set", "Examples", "Captions", "No false word", "Words said", "False claim", "Empty", "CIDEr"]]
    for (name, size), result in results.items():
        shown = [system for system in _SYSTEMS if system in result["systems"]]
        for system in shown:
            measured = result["systems"][system]
            shares = (f"{measured[key]:.0f}%" for key in ("no_false_word", "words_said", "false_claim", "empty"))
            cell = [name, str(size)] if system == shown[0] else ["", ""]
            rows.append([*cell, _SYSTEMS[system], *shares, f"{measured['CIDEr']:.0f}"])
    return rows


def race(results: Results) -> list[list[str]]:
    rivals = {
        "copying": "Gain over copying",
        "constant": "Over a constant",
        "ngram": "Over n-grams",
        "lora": "Over LoRA",
    }
    rows = [["Set", "Examples", "`auto` chose", "CIDEr", *rivals.values()]]
    for (name, size), result in results.items():
        gains = {"ngram": "the same", "lora": ""} | {rival: _gain(gain) for rival, gain in result["gains"].items()}
        cider = result["systems"][f"{result['view']}, keep"]["CIDEr"]
        rows.append([name, str(size), result["method"], f"{cider:.0f}", *(gains[rival] for rival in rivals)])
    return rows


def trust(results: Results) -> list[list[str]]:
    rows = [["Set", "Examples", "AUC", "No false word: the report", "New items", "CIDEr: the report", "New items"]]
    for (name, size), result in results.items():
        estimate, measured = result["estimate"], result["systems"][f"{result['view']}, omit"]
        right, cider = estimate["no_false_word"], estimate["CIDEr"]
        rows.append(
            [
                name,
                str(size),
                f"{result['word_auc'][result['view']]:.2f}",
                "{:.0f}% ({:.0f} to {:.0f})".format(*(100 * share for share in (right["mean"], *right["interval"]))),
                f"{measured['no_false_word']:.0f}%",
                "{:.0f} ({:.0f} to {:.0f})".format(cider["mean"], *cider["interval"]),
                f"{measured['CIDEr']:.0f}",
            ]
        )
    return rows


def _gain(interval: list[float]) -> str:
    return "{:+z.0f} ({:+z.0f} to {:+z.0f})".format(*interval)
