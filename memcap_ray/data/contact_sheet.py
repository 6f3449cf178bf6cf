"""One HTML file that shows some of a dataset's images as the model gets them, with their captions."""

import base64
import io

import jinja2
from PIL import Image

from memcap_ray.core.errors import InputError
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.data.images import load_image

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
    tiles = [(example, *_tile(example, size)) for example in dataset.sample(None, limit)]
    page = jinja2.Template(_PAGE, autoescape=True, trim_blocks=True)
    return str(page.render(name=dataset.name, count=f"{dataset.count():,}", size=size, tiles=tiles))


def _tile(example: Example, size: int) -> tuple[str, str]:
    """The PNG in base 64, or why there is none."""
    if not example.image:
        return "", "It was imported without its file."
    try:
        square = load_image(example.image).resize((size, size), Image.Resampling.BICUBIC)
    except InputError as error:
        return "", str(error)
    file = io.BytesIO()
    # From the pixels alone: a browser would apply a colour profile, which the model never sees.
    Image.frombytes("RGB", square.size, square.tobytes()).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode(), ""
