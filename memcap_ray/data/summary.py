"""Inspecting a dataset: its counts, lengths and duplicates, and an HTML contact sheet of its images."""

import base64
import io
from collections import Counter
from typing import Any

import jinja2
import pyarrow.compute as pc
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import SKIPPED, SPLITS, Dataset, Example
from memcap_ray.data.images import load_image
from memcap_ray.data.pixels import PixelRule
from memcap_ray.text.words import exceeds, fold, is_punctuation, sentences


def identical_images(dataset: Dataset) -> list[list[dict[str, str]]]:
    """Each set of examples whose files have the same bytes, as their `id`, `image` and `split`."""
    table = (dataset.location / dataset.manifest.table).read_table(["id", "image", "split", "hash"])
    counts = table["hash"].value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    groups: dict[str, list[dict[str, str]]] = {}
    for batch in table.filter(pc.is_in(table["hash"], repeated)).to_batches(8192):
        for row in batch.to_pylist():
            groups.setdefault(row.pop("hash"), []).append(row)
    return list(groups.values())


def crosses_splits(group: list[dict[str, str]]) -> bool:
    return len({image["split"] for image in group}) > 1


def group_text(group: list[dict[str, str]]) -> str:
    """Format up to four of a set of identical images, starting with one from each split."""
    firsts = list({image["split"]: image for image in reversed(group)}.values())[::-1]
    shown = [*firsts, *(image for image in group[:4] if image not in firsts)][:4]
    more = " = ..." if len(group) > len(shown) else ""
    return " = ".join(f"{image['id']} ({image['split']})" for image in shown) + more


def summarise(dataset: Dataset, max_words: int, max_sentences: int) -> dict[str, Any]:
    """Compute a dataset's statistics. Training cuts captions at `max_words` a sentence and `max_sentences`."""
    splits = {split: {"images": 0, "captions": 0} for split in SPLITS}
    lengths: dict[str, Counter[int]] = {name: Counter() for name in ("captions", "words", "sentences")}
    vocabulary: Counter[str] = Counter()
    texts: dict[str, set[str]] = {split: set() for split in SPLITS}
    cut = 0
    for example in dataset.examples():
        splits[example.split]["images"] += 1
        splits[example.split]["captions"] += len(example.captions)
        lengths["captions"][len(example.captions)] += 1
        texts[example.split].update(example.captions)
        for parts in map(sentences, example.captions):
            words = [fold(word) for part in parts for word in part if not is_punctuation(word)]
            vocabulary.update(words)
            lengths["words"][len(words)] += 1
            lengths["sentences"][len(parts)] += 1
            cut += exceeds(parts, max_sentences, max_words)
    skipped = dataset.location / SKIPPED
    return {
        "name": dataset.name,
        "images": dataset.count(),
        "captions": dataset.manifest.captions,
        "splits": splits,
        "skipped": skipped.read_bytes().count(b"\n") if skipped.exists() else 0,
        "captions_per_image": _spread(lengths["captions"]),
        "words_per_caption": _spread(lengths["words"]),
        "sentences_per_caption": _spread(lengths["sentences"]),
        "pixel_rule": dataset.manifest.pixels.describe(),
        "distinct_words": len(vocabulary),
        "cut_captions": cut,
        "repeated_captions": dataset.manifest.captions - len(set().union(*texts.values())),
        "held_out_captions_in_train": len((texts["val"] | texts["test"]) & texts["train"]),
        "identical_images": identical_images(dataset),
    }


def summary_text(summary: dict[str, Any]) -> str:
    lines = [f"{summary['name']}: {summary['images']:,} images, {summary['captions']:,} captions", ""]
    lines.append(f"{'':24}{'images':>10}{'captions':>10}")
    lines += [
        f"{split:24}{counts['images']:>10,}{counts['captions']:>10,}" for split, counts in summary["splits"].items()
    ]
    lines += ["", f"{'':24}{'least':>10}{'median':>10}{'95%':>10}{'most':>10}"]
    for key in ("captions_per_image", "words_per_caption", "sentences_per_caption"):
        lines.append(f"{key.replace('_', ' '):24}" + "".join(f"{value:>10,}" for value in summary[key].values()))
    groups = sorted(summary["identical_images"], key=crosses_splits, reverse=True)
    lines += [
        "",
        f"Pixel rule: {summary['pixel_rule']}",
        f"Distinct words: {summary['distinct_words']:,}",
        f"Captions that training cuts (model.max_words, model.max_sentences): {summary['cut_captions']:,}",
        f"Images skipped at import ({SKIPPED}): {summary['skipped']:,}",
        f"Captions that repeat another: {summary['repeated_captions']:,}",
        f"Distinct val and test captions that train has too: {summary['held_out_captions_in_train']:,}",
        f"Sets of identical images: {len(groups):,}, of which {sum(map(crosses_splits, groups)):,} across splits",
        *(f"  {group_text(group)}" for group in groups[:10]),
    ]
    if len(groups) > 10:
        lines.append("  --json lists them all")
    return "\n".join(lines)


def _spread(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts.elements()) or [0]
    places = {"min": 0, "median": 50, "p95": 95, "max": 100}
    return {name: values[(len(values) - 1) * percent // 100] for name, percent in places.items()}


_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{{ name }}</title>
<style>
  body { font: 14px/1.4 system-ui, sans-serif; margin: 1.5rem; background: #eee; color: #222; }
  main { display: grid; grid-template-columns: repeat(auto-fill, 224px); gap: 1.25rem; }
  figure { margin: 0; overflow-wrap: anywhere; }
  img { width: 224px; height: 224px; outline: 1px solid #bbb; }
  p { margin: 0.3rem 0; }
</style>
<h1>{{ name }}</h1>
<p>{{ tiles | length }} of {{ count }} images as the model sees them: upright, on white,
  squashed to {{ size }} pixels square.</p>
<main>
{% for example, png, problem in tiles %}
<figure>
  {% if png %}<img src="data:image/png;base64,{{ png }}" alt="">
  {% else %}<p><strong>{{ problem }}</strong></p>{% endif %}
  <figcaption>
    <b>{{ example.id }}</b> ({{ example.split }})
    {% for caption in example.captions[:5] %}<p dir="auto">{{ caption }}</p>{% endfor %}
  </figcaption>
</figure>
{% endfor %}
</main>
"""


def contact_sheet(dataset: Dataset, size: int, limit: int) -> str:
    """Return the HTML for `limit` images, resized to the encoder's `size` x `size` input."""
    tiles = [(example, *_tile(example, size, dataset.manifest.pixels)) for example in dataset.sample(None, limit)]
    page = jinja2.Template(_PAGE, autoescape=True, trim_blocks=True)
    return str(page.render(name=dataset.name, count=f"{dataset.count():,}", size=size, tiles=tiles))


def is_contact_sheet(file: Location) -> bool:
    """Return whether memcap wrote the file, going by the page's own opening."""
    with file.open() as opened:
        start = bytes(opened.read(8192)).decode(errors="replace")
    return start.startswith(_PAGE.partition("{{")[0]) and " images as the model sees them: upright" in start


def _tile(example: Example, size: int, rule: PixelRule) -> tuple[str, str]:
    """The PNG in base 64, or why there is none."""
    if not example.image:
        return "", "It was imported without its file."
    try:
        square = load_image(example.image, rule=rule).resize((size, size), Image.Resampling.BICUBIC)
    except InputError as error:
        return "", str(error)
    file = io.BytesIO()
    # From the pixels alone: a browser would apply a colour profile, which the model never sees.
    Image.frombytes("RGB", square.size, square.tobytes()).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode(), ""
