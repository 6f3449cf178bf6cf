"""What a report opens with: whether the captions could be published, in plain sentences and in a table."""

from collections.abc import Mapping
from typing import Any

from memcap_ray.data.placeholders import GAP_MARK
from memcap_ray.metrics.diagnostics import COLLAPSED_BELOW

_WAYS = {
    "all_words": "Saying every word (--unsure keep)",
    "photo_alone": "From the photo alone",
    "photo_alone_all_words": "From the photo alone, saying every word",
    "variants": "For variants of an example",
}
_CONTROLS = {
    "pasted_facts": "pasting the facts together",
    "nearest_images": "copying the nearest images",
    "best_constant": "one constant caption",
}
_LEADS = {
    "no_false_word": ("more captions with no false word", "fewer captions with no false word"),
    "words_said": ("more of the words", "fewer of the words"),
    "CIDEr": ("a higher CIDEr", "a lower CIDEr"),
}
_RESTATED_MARGIN = 0.02


def verdict(scores: Mapping[str, Any]) -> list[str]:
    truth = scores["truth"]
    ours, names = truth["default"], [fact["name"] for fact in scores["facts"]]
    given = f", given their {_joined(names)}," if names else ""
    sentences = [
        f"Of {ours['images']:,} new images{given} {_shown(ours, 'no_false_word')} got a caption with no false word.",
        f"The captions said {_shown(ours, 'words_said')} of the words that people wrote for those images.",
    ]
    if unfinished := scores.get("unfinished"):
        sentences.append(f"Too little was sure to finish {unfinished:,} of them, which are empty or have a {GAP_MARK}.")
    for key, title in (("photo_alone", "From the photo alone"), ("variants", "For variants of an example")):
        if key in truth:
            right, said = _shown(truth[key], "no_false_word"), _shown(truth[key], "words_said")
            sentences.append(f"{title}, {right} had no false word, and they said {said} of the words.")
    sentences += [_against(title, truth[key]) for key, title in _CONTROLS.items() if key in truth]
    sentences += _faults(scores["diagnostics"], scores.get("reference_diagnostics"), ours["images"])
    if not scores["looks_at_images"]:
        sentences.append(
            "The captions show no sign of depending on the image: they score as well when they are shuffled."
        )
    sentences.append(
        "A word counts as false if neither a reference nor the image's facts have it, so a synonym does too. "
        "The ranges are 95% intervals."
    )
    return sentences


def _faults(ours: Mapping[str, float], people: Mapping[str, float] | None, images: int) -> list[str]:
    """Say if the captions have collapsed to a few, or repeat themselves far more than people's do."""
    if not people:
        return []
    faults = []
    if ours["distinct_captions"] < COLLAPSED_BELOW * people["distinct_captions"]:
        counts = (round(images * shares["distinct_captions"]) for shares in (ours, people))
        faults.append("The captions have collapsed: the distinct ones number {:,}, and people's {:,}.".format(*counts))
    if ours["restated_sentences"] > people["restated_sentences"] + _RESTATED_MARGIN:
        faults.append(
            f"{ours['restated_sentences']:.0%} of the sentences repeat an earlier one, in its words or in others, "
            f"against {people['restated_sentences']:.0%} of people's."
        )
    return faults


def _against(title: str, control: Mapping[str, Any]) -> str:
    differences = []
    for measure, (ahead, behind) in _LEADS.items():
        low, high = control[measure]["our_lead"]["interval"]
        differences += [ahead] * (low > 0) + [behind] * (high < 0)
    figures = (
        f"{control['no_false_word']['mean']:.0%} with no false word, {control['words_said']['mean']:.0%} of the words"
    )
    outcome = f"memcap has {_joined(differences)}" if differences else "memcap cannot be told apart from it"
    return f"Against {title} ({figures}), {outcome}."


def truth_rows(scores: Mapping[str, Any]) -> list[list[str]]:
    """Return a header, then a row for each way of captioning and each control."""
    titles = {"default": "New images", **_WAYS} | {key: f"Control: {title}" for key, title in _CONTROLS.items()}
    truth = scores["truth"]
    rows = [[title, *(_shown(truth[key], name) for name in _LEADS)] for key, title in titles.items() if key in truth]
    return [["", "No false word", "Words said", "CIDEr"], *rows]


def _shown(row: Mapping[str, Any], measure: str) -> str:
    mean, (low, high) = row[measure]["mean"], row[measure]["interval"]
    if measure == "CIDEr":
        return f"{mean:.0f} ({low:.0f} to {high:.0f})"
    return f"{mean:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def _joined(parts: list[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]
