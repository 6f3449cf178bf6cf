"""The commonest findings of the X-rays' `problems` column: which of them a report asserts, and which a probe sees.

The patterns were written by a model from the training reports. Their F1 on people's own reports says how far to trust
them.

Shapes: I images, J training images, F findings, G whole-image width.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Finding(NamedTuple):
    labels: tuple[str, ...]
    """Its names in the `problems` column."""
    pattern: str
    """How a report says it."""


FINDINGS = {
    "lung volume": Finding(("Lung",), r"low (lung )?volume|volumes are (\w+ )?low|hy(per|po)-?(inflat|expan|aerat)"),
    "opacity": Finding(("Opacity",), r"opacit|opacif"),
    "cardiomegaly": Finding(
        ("Cardiomegaly",), r"cardiomegaly|(heart|cardiac)[\w ]* enlarge|enlarge[\w ]* (heart|cardiac)|heart is large"
    ),
    "atelectasis": Finding(("Pulmonary Atelectasis",), r"atelecta"),
    "calcification": Finding(("Calcinosis", "Calcified Granuloma"), r"calcifi|granuloma"),
    "spine": Finding(("Thoracic Vertebrae", "Spine"), r"degenerative|spondyl"),
    "scarring": Finding(("Cicatrix",), r"scar"),
    "markings": Finding(("Markings",), r"(interstitial|bronchovascular|lung) markings|crowding"),
    "aorta": Finding(("Aorta", "Aorta, Thoracic", "Atherosclerosis"), r"tortuo|atheroscl|ectati|ectasia|unfold"),
    "effusion": Finding(("Pleural Effusion",), r"effusion"),
}
_RULED_OUT_BY = {
    "cardiomegaly": r"normal (heart|cardiac)|(heart|cardiac|cardiomediastinal)[\w ,]* (normal|unremarkable)",
    "opacity": r"lungs are clear|clear lungs",
    "atelectasis": r"lungs are clear|clear lungs",
    "effusion": r"\bno [\w ,]*effusion",
}
_CLAUSE_END = re.compile(r"[.;]|\b(?:but|however|although)\b")
_NEGATES_WHAT_FOLLOWS = re.compile(r"\b(?:no|not|without|negative for|free of|clear of|resolution of)\b")
_NEGATES_WHAT_PRECEDES = re.compile(r"\b(?:not (?:\w+ )?(?:seen|identified|present|enlarged)|resolved|absent)\b")
_WEIGHT_DECAYS = (0.03, 0.1, 0.3, 1.0, 3.0)
_THRESHOLDS = np.arange(0.05, 0.6, 0.025)


def asserted(reports: Sequence[str]) -> np.ndarray:
    """Return `says_IF`: whether each report names each finding in a clause that does not negate it."""
    clauses = [_CLAUSE_END.split(report.lower()) for report in reports]
    return np.array(
        [
            [any(_asserts(clause, finding.pattern) for clause in of_report) for finding in FINDINGS.values()]
            for of_report in clauses
        ]
    )


def _asserts(clause: str, pattern: str) -> bool:
    match = re.search(pattern, clause)
    if not match:
        return False
    before, after = clause[: match.end()], clause[match.start() :]
    return not (_NEGATES_WHAT_FOLLOWS.search(before) or _NEGATES_WHAT_PRECEDES.search(after))


def contradicts_itself(report: str) -> bool:
    """Return whether a report asserts a finding that one of its other sentences rules out."""
    says = dict(zip(FINDINGS, asserted([report])[0], strict=True))
    return any(says[name] and re.search(pattern, report.lower()) for name, pattern in _RULED_OUT_BY.items())


def labelled(table: Path, images: Sequence[str]) -> np.ndarray:
    """Return `has_IF` for these image files, from the table's `problems` column."""
    rows = map(json.loads, table.read_text().splitlines())
    problems = {row["image"]: {label.strip() for label in row["problems"].split(";")} for row in rows}
    return np.array(
        [
            [not problems[Path(image).name].isdisjoint(finding.labels) for finding in FINDINGS.values()]
            for image in images
        ]
    )


def micro_f1(says_IF: np.ndarray, has_IF: np.ndarray) -> float:
    """Return the F1 over all pairs of an image and a finding, in percent."""
    return float(200 * (says_IF & has_IF).sum() / max(1, says_IF.sum() + has_IF.sum()))


def scores(says_IF: np.ndarray, has_IF: np.ndarray) -> dict[str, float]:
    precision = 100 * (says_IF & has_IF).sum() / max(1, says_IF.sum())
    return {"Findings right %": float(precision), "Findings F1": micro_f1(says_IF, has_IF)}


def linear_probe(
    training: tuple[np.ndarray, np.ndarray], validation: tuple[np.ndarray, np.ndarray], test_IG: np.ndarray
) -> np.ndarray:
    """Return `says_IF` from a logistic regression, whose weight decay and threshold give the best validation F1.

    `training` and `validation` each hold the images' vectors and their labels.
    """
    (vectors_JG, has_JF), (validation_IG, has_IF) = training, validation
    mean_G, deviation_G = vectors_JG.mean(0), vectors_JG.std(0)

    def standardised(vectors_IG: np.ndarray) -> torch.Tensor:
        return torch.tensor((vectors_IG - mean_G) / deviation_G, dtype=torch.float32)

    def chances(probe: torch.nn.Linear, vectors_IG: np.ndarray) -> np.ndarray:
        return probe(standardised(vectors_IG)).sigmoid().detach().numpy()

    probes = [_fit(standardised(vectors_JG), torch.tensor(has_JF).float(), decay) for decay in _WEIGHT_DECAYS]
    probe, threshold = max(
        ((probe, threshold) for probe in probes for threshold in _THRESHOLDS),
        key=lambda pair: micro_f1(chances(pair[0], validation_IG) > pair[1], has_IF),
    )
    return chances(probe, test_IG) > threshold


def _fit(vectors_JG: torch.Tensor, has_JF: torch.Tensor, weight_decay: float) -> torch.nn.Linear:
    probe = torch.nn.Linear(vectors_JG.shape[1], has_JF.shape[1])
    for parameter in probe.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        errors = torch.nn.functional.binary_cross_entropy_with_logits(probe(vectors_JG), has_JF, reduction="sum")
        total = errors / len(has_JF) + weight_decay * probe.weight.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    return probe
