"""A run's report: report.json for programs, and a self-contained report.html for people."""

import base64
import io
import json
from typing import Any

import jinja2

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.images import load_image
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.evaluation.plots import curves_plot, scale_plot
from memcap_ray.evaluation.split import Split
from memcap_ray.evaluation.summary import score_notes, score_rows
from memcap_ray.memory.captioning import caption_features
from memcap_ray.memory.reader import Memory
from memcap_ray.models.store import Model

JSON, HTML = "report.json", "report.html"
SHOWN_SAMPLES = 12


def read_report(folder: Location) -> dict[str, Any]:
    """Empty if it is missing or damaged, so that it is made again."""
    try:
        return dict(json.loads((folder / JSON).read_bytes()))
    except (InputError, ValueError, TypeError):
        return {}


def write_report(folder: Location, report: dict[str, Any], model: Model, split: Split, memory: Memory | None) -> None:
    samples = report["samples"][:SHOWN_SAMPLES]
    examples = split.dataset.find([sample["id"] for sample in samples])
    features = split.store.read([example.hash for example in examples])
    explained = caption_features(model, features, DecodeConfig(**model.manifest.decode), memory, evidence=True)
    plots = {f"{stage.upper()} curves": curves_plot(stage, one["curve"]) for stage, one in report["training"].items()}
    if "memory_scale" in report:
        plots["CIDEr against the bank's size"] = scale_plot(report["memory_scale"])
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template(HTML).render(
        title=folder.name,
        report=report,
        rows=score_rows(report),
        notes=score_notes(report),
        plots={title: _data_uri(png, "png") for title, png in plots.items()},
        samples=[
            {**sample, "picture": _thumbnail(example.image), "explained": caption}
            for sample, example, caption in zip(samples, examples, explained, strict=True)
        ],
    )
    (folder / HTML).write_text(page)
    (folder / JSON).write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n")


def _thumbnail(location: str) -> str | None:
    """None for a dataset of features alone, or one whose images have moved."""
    try:
        image = load_image(location)
    except InputError:
        return None
    image.thumbnail((240, 240))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=88)
    return _data_uri(file.getvalue(), "jpeg")


def _data_uri(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
