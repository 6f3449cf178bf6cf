"""The page at `/`: one file, which asks nothing of any other site."""

from functools import cache

from memcap_ray.data.annotations import MAX_CAPTION
from memcap_ray.data.images import SUFFIXES
from memcap_ray.evaluation.viewer import render
from memcap_ray.serving.config import TOKEN_VARIABLE
from memcap_ray.serving.schemas import MAX_BODY_BYTES


@cache
def page() -> tuple[str, dict[str, str]]:
    """The HTML, and the headers to send it with."""
    html, policy = render(
        "serving/page",
        "img-src 'self' blob: data:; connect-src 'self'",
        suffixes=SUFFIXES,
        max_bytes=MAX_BODY_BYTES,
        max_caption=MAX_CAPTION,
        token_variable=TOKEN_VARIABLE,
    )
    return html, {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
