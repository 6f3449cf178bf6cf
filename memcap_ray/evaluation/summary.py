"""An evaluation's scores as rows and sentences, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from memcap_ray.evaluation.verdict import truth_rows, verdict

METRICS = ("CIDEr", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L")
_CONTROLS = {
    "nearest_images": "Control: copying the nearest images",
    "best_constant": "Control: best constant caption",
    "pasted_facts": "Control: pasting the facts",
    "shuffled_images": "Control: shuffled images",
}
_GAINS = {
    "gain": "Gain from memory",
    "gain_over_nearest_images": "Gain over the nearest images",
    "gain_over_best_constant": "Gain over the constant caption",
}


def score_rows(scores: Mapping[str, Any]) -> list[list[str]]:
    """Return the scores as a header, then one row for each system."""
    names = [name for name in METRICS if name in scores]
    systems = (
        {"With memory": scores, "No memory": scores["no_memory"]}
        if "no_memory" in scores
        else {"With memory" if "bank_version" in scores else "Model": scores}
    )
    controls = scores.get("control_scores", {})
    systems |= {title: controls[key] for key, title in _CONTROLS.items() if key in controls}
    rows = [[title, *(_cell(system, name) for name in names)] for title, system in systems.items()]
    return [["", *names], *rows]


def _cell(system: Mapping[str, Any], metric: str) -> str:
    if metric == "CIDEr" and "interval" in system:
        return "{:.1f} ({:.1f} to {:.1f})".format(system[metric], *system["interval"])
    return f"{system[metric]:.1f}" if metric in system else ""


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    how = ", each left out of the bank in turn" * scores.get("leaves_one_out", False)
    how += " (as in tuning, so the score is a little high)" * scores.get("was_tuned_on", False)
    notes = [
        f"{scores['images']} {scores['split']} images of {scores['dataset']}{how}; tokenizer: {scores['tokenizer']}"
    ]
    notes += [f"Method: {scores['method']}"] if scores.get("method") else []
    for key, title in _GAINS.items():
        if key in scores:
            low, high = scores[key]["interval"]
            notes.append(f"{title}: {scores[key]['CIDEr']:+z.1f} CIDEr (95% interval {low:+z.1f} to {high:+z.1f})")
    notes += [f"The constant caption: {scores['constant_caption']}"] if "constant_caption" in scores else []
    shown = (
        f"{name.replace('_', ' ')} {format(value, '.1f' if '_per_' in name else '.1%')}"
        for name, value in scores["diagnostics"].items()
    )
    return [*notes, f"Captions: {', '.join(shown)}", *(f"Warning: {warning}" for warning in scores["warnings"])]


def accepted_rows(review: Mapping[str, Any]) -> list[list[str]]:
    """Return a header, then the quality of the captions that each confidence threshold accepts."""
    rows = [
        [f"{row['confidence']:.3f}", f"{row['share']:.0%}", f"{row['CIDEr']:.1f}"]
        + [f"{row[name]:.0%}" for name in ("word_overlap", "no_false_word", "no_false_word_at_least")]
        for row in review["accepted"]
    ]
    return [["Confidence from", "Accepted", "CIDEr", "Words right", "No false word", "Its 95% lower bound"], *rows]


def review_notes(review: Mapping[str, Any]) -> list[str]:
    notes = [f"Unfamiliar images: {review['unfamiliar']}"] if review["unfamiliar"] else []
    titles = {"wrong_words": "wrong, of the times said", "missed_words": "missed, of the times that people said it"}
    for key, title in titles.items():
        if review[key]:
            listed = ", ".join("{word} ({times} of {of})".format(**error) for error in review[key])
            notes.append(f"Most often {title}: {listed}")
    return notes


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows as an aligned Markdown table."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in [rows[0], rule, *rows[1:]])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def score_text(scores: Mapping[str, Any]) -> str:
    lines = [*verdict(scores), "", text_table(truth_rows(scores)), ""] if "truth" in scores else []
    lines += [text_table(score_rows(scores)), "", *score_notes(scores)]
    if review := scores.get("review"):
        lines += ["", text_table(accepted_rows(review)), "", *review_notes(review)]
    return "\n".join(lines).rstrip()
