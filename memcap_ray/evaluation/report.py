"""A run's report: report.json for programs, and a self-contained report.html for people."""

import base64
import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.thumbnails import thumbnail
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.plots import curves_plot, scale_plot
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.summary import score_notes, score_rows
from memcap_ray.evaluation.viewer import render
from memcap_ray.memory.bank.segments import bank_images, serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.consensus import Voter
from memcap_ray.memory.evidence import Caption, Neighbour
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

JSON, HTML = "report.json", "report.html"
SHOWN_SAMPLES = 12
# These keep the file to a few megabytes, whatever the bank's size and k.
KEPT_NEIGHBOURS, MAX_THUMBNAILS = 32, 600
PICTURE_SIDE, THUMBNAIL_SIDE = 480, 112

Identity = tuple[str, str]
"""A bank image's source and id."""


def read_report(folder: Location) -> dict[str, Any]:
    """Empty if it is missing or damaged, so that it is made again."""
    try:
        return dict(json.loads((folder / JSON).read_bytes()))
    except (InputError, ValueError, TypeError):
        return {}


def write_report(folder: Location, report: dict[str, Any], model: Model, split: Split, memory: Memory | None) -> None:
    samples = report["samples"][:SHOWN_SAMPLES]
    training = report.get("training") or {}
    plots = {f"{stage.upper()} curves": curves_plot(stage, one["curve"]) for stage, one in training.items()}
    if "memory_scale" in report:
        plots["CIDEr against the bank's size"] = scale_plot(report["memory_scale"])
    page, _ = render(
        "evaluation/report",
        "img-src data:",
        title=folder.name,
        report=report,
        rows=score_rows(report),
        notes=score_notes(report),
        plots={title: _data_uri(png, "png") for title, png in plots.items()},
        samples=samples,
        evidence=_evidence([sample["id"] for sample in samples], model, split, memory),
    )
    (folder / HTML).write_text(page)
    (folder / JSON).write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n")


def _evidence(ids: list[str], model: Model, split: Split, memory: Memory | None) -> dict[str, Any]:
    """What report.js reads."""
    examples, config = split.dataset.find(ids), DecodeConfig(**model.manifest.decode)
    features = split.store.read([example.hash for example in examples])
    samples: list[dict[str, Any]] = [
        {"id": example.id, "picture": _picture(example.image, example.hash, PICTURE_SIDE), "alone": _rounded(alone)}
        for example, alone in zip(examples, caption_features(model, features, config, evidence=True), strict=True)
    ]
    if memory is None:
        return {"samples": samples, "thumbnails": []}
    answers = caption_features(model, features, config, memory, evidence=True)
    cited = _trim(answers)
    for sample, answer in zip(samples, answers, strict=True):
        sample["answer"] = _rounded(answer)
    return {"samples": samples, "thumbnails": list(_thumbnails(memory.bank, cited[:MAX_THUMBNAILS]))}


def _trim(answers: list[Caption]) -> list[Identity]:
    """Drop the neighbours that matter least. Returns the images of the rest, the most prominent first."""
    lists: list[Sequence[Neighbour | Voter]] = [answer.consensus.voters for answer in answers if answer.consensus]
    for word in (word for answer in answers for word in [*(answer.words or ()), *(answer.ends or ())]):
        for token in word.tokens:
            agreeing = [one for one in token.neighbours if one.token == token.token]
            token.neighbours = [*agreeing, *(one for one in token.neighbours if one.token != token.token)]
            del token.neighbours[KEPT_NEIGHBOURS:]
            lists.append(token.neighbours)
    images = [dict.fromkeys((one.source, one.image_id) for one in some) for some in lists]
    return list(dict.fromkeys(image for rank in zip_longest(*images) for image in rank if image))


def _rounded(caption: Caption) -> Any:
    return json.loads(json.dumps(caption.to_dict()), parse_float=lambda digits: round(float(digits), 4))


def _thumbnails(bank: Bank, images: list[Identity]) -> Iterator[tuple[str, str, str]]:
    for record, rows_I, _ in bank.locate([serial(*one) for one in images], ["id"]):
        for image in bank_images(bank.segments[record.name].images().take(rows_I)):
            if uri := _picture(bank.pixels(image) or image.location, image.hash, THUMBNAIL_SIDE):
                yield image.source, image.id, uri


def _picture(source: str | bytes, content_hash: str, side: int) -> str | None:
    jpeg = thumbnail(source, content_hash, side)
    return _data_uri(jpeg, "jpeg") if jpeg else None


def _data_uri(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
