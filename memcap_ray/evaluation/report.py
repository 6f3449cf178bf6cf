"""A run's report: report.json for programs, and a self-contained report.html for people."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from memcap_ray.core.errors import InputError
from memcap_ray.core.ownership import OwnFolder
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Example
from memcap_ray.data.images import data_uri, thumbnail
from memcap_ray.data.pixels import PixelRule
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.summary import accepted_rows, review_notes, score_notes, score_rows
from memcap_ray.evaluation.verdict import truth_rows, verdict
from memcap_ray.evaluation.viewer import render
from memcap_ray.inference import caption_features, decode_config
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.consensus import Voter
from memcap_ray.memory.evidence import Caption, Neighbour
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

JSON, HTML = "report.json", "report.html"
SHOWN_SAMPLES = 12
# These keep the file to a few megabytes, whatever the bank's size and k.
KEPT_NEIGHBOURS, MAX_THUMBNAILS = 32, 600
PICTURE_SIDE, THUMBNAIL_SIDE = 480, 112
_MODEL, _MEMORY, _FAINT = "#3563c9", "#e08a1e", "#8a8f98"

Identity = tuple[str, str]
"""A bank image's source and id."""


def read_report(folder: Location) -> dict[str, Any]:
    """Read report.json. A missing or damaged one reads as empty, so that it is made again."""
    try:
        return dict(json.loads((folder / JSON).read_bytes()))
    except (InputError, ValueError, TypeError):
        return {}


def write_report(folder: Location, report: dict[str, Any], model: Model, split: Split, memory: Memory | None) -> None:
    samples = report["samples"][:SHOWN_SAMPLES]
    training = report.get("training") or {}
    plots = dict(plot for stage, history in training.items() for plot in curve_plots(stage, history["curve"]))
    if "memory_scale" in report:
        plots["CIDEr against the bank's size"] = scale_plot(report["memory_scale"])
    page, _ = render(
        "evaluation/report.html",
        ["evaluation/report.js"],
        "img-src data:",
        title=folder.name,
        report=report,
        verdict=verdict(report),
        truth=truth_rows(report),
        rows=score_rows(report),
        notes=score_notes(report),
        accepted=accepted_rows(report["review"]),
        review_notes=review_notes(report["review"]),
        plots={title: data_uri(png, "png") for title, png in plots.items()},
        samples=samples,
        evidence=_evidence([sample["id"] for sample in samples], model, split, memory),
    )
    OwnFolder(folder).write(HTML, page.encode())
    OwnFolder(folder).write(JSON, (json.dumps(report, indent=2, ensure_ascii=False) + "\n").encode())


def _evidence(ids: list[str], model: Model, split: Split, memory: Memory | None) -> dict[str, Any]:
    """Caption the samples with and without the memory, and return the evidence and thumbnails that report.js shows."""
    examples, config = split.dataset.find(ids), decode_config(model)
    features = split.store.of_examples(examples)
    samples: list[dict[str, Any]] = [
        {"id": example.id, "picture": _picture(example, model.manifest.encoder.pixels)} for example in examples
    ]
    if model.speaks:
        for sample, alone in zip(
            samples,
            caption_features(model, features, config.model_copy(update={"unsure": None}), evidence=True),
            strict=True,
        ):
            sample["alone"] = _rounded(alone)
    if memory is None:
        return {"samples": samples, "thumbnails": []}
    answers = caption_features(model, features, config, memory, evidence=True, own_captions=False)
    cited = _trim(answers)
    for sample, answer in zip(samples, answers, strict=True):
        sample["answer"] = _rounded(answer)
    return {"samples": samples, "thumbnails": list(_thumbnails(memory.bank, cited[:MAX_THUMBNAILS]))}


def _trim(answers: list[Caption]) -> list[Identity]:
    """Drop the neighbours that matter least. Returns the images of the rest, the most prominent first."""
    lists: list[Sequence[Neighbour | Voter]] = [answer.consensus.voters for answer in answers if answer.consensus]
    for word in (word for answer in answers for word in [*(answer.words or ()), *(answer.ends or ())]):
        for token in word.tokens:
            agreeing = [neighbour for neighbour in token.neighbours if neighbour.token == token.token]
            token.neighbours = [
                *agreeing,
                *(neighbour for neighbour in token.neighbours if neighbour.token != token.token),
            ]
            del token.neighbours[KEPT_NEIGHBOURS:]
            lists.append(token.neighbours)
    images = [dict.fromkeys((neighbour.source, neighbour.image_id) for neighbour in cited) for cited in lists]
    return list(dict.fromkeys(image for rank in zip_longest(*images) for image in rank if image))


def _rounded(caption: Caption) -> Any:
    return json.loads(json.dumps(caption.to_dict()), parse_float=lambda digits: round(float(digits), 4))


def _thumbnails(bank: Bank, images: list[Identity]) -> Iterator[tuple[str, str, str]]:
    for identity, jpeg in bank.pictures(images, THUMBNAIL_SIDE).items():
        yield *identity, data_uri(jpeg)


def _picture(example: Example, rule: PixelRule) -> str | None:
    jpeg = thumbnail(example.image, example.hash, PICTURE_SIDE, rule)
    return data_uri(jpeg) if jpeg else None


def curve_plots(stage: str, curve: Sequence[Mapping[str, float]]) -> Iterator[tuple[str, bytes]]:
    """Yield each curve's title and plot. They are separate images, so that a narrow screen can stack them."""
    shown = {"loss": "loss per token"} if stage == "xe" else {"reward": "sample reward"}
    for key, name in (shown | {"val_CIDEr": "validation CIDEr"}).items():
        figure, title = Figure((4.6, 2.7), layout="constrained"), f"{stage.upper()}: {name}"
        axes, points = figure.subplots(), [(row["epoch"], row[key]) for row in curve if key in row]
        axes.plot(*zip(*points, strict=True), "o-", color=_MODEL, markersize=3)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield title, _png(figure)


def scale_plot(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """CIDEr against the bank's size. With a no-memory score, the band is the paired interval of the gain over it."""
    figure = Figure((6, 3.4), layout="constrained")
    axes, sizes, base = figure.subplots(), [row["images"] for row in rows], rows[0].get("no_memory", 0)
    axes.plot(sizes, [row["CIDEr"] for row in rows], "o-", color=_MEMORY, label="with memory, and 95% interval")
    axes.fill_between(
        sizes, *([base + row["interval"][end] for row in rows] for end in (0, 1)), color=_MEMORY, alpha=0.15
    )
    axes.plot(sizes, [row["nearest_images"] for row in rows], "s:", color=_FAINT, label="copying the nearest images")
    if "no_memory" in rows[0]:
        axes.axhline(base, color=_MODEL, linestyle="--", linewidth=1, label="no memory")
    axes.set(xscale="log", xlabel="images in the bank", ylabel="CIDEr")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.legend(frameon=False)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(_FAINT)
        axes.tick_params(color=_FAINT, labelsize=9)
        axes.grid(axis="y", color=_FAINT, alpha=0.2)
        axes.title.set_fontsize(11)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()
