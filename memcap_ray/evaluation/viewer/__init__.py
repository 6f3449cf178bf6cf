"""The evidence viewer and style sheet that report.html and the server's page share, inlined into one file."""

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import jinja2

_FOLDER = "evaluation/viewer"
_SHARED = ("style.css", "dom.js", "attention.js", "evidence.js", "viewer.js")


def render(template: str, own: Sequence[str], allowed: str, **context: Any) -> tuple[str, str]:
    """Return a page with its `own` scripts and styles, named from the package's root, and its Content-Security-Policy.

    The policy lets our own script and style sheet run, by their hashes, and nothing else but the `allowed` directives.
    """
    loader = jinja2.PackageLoader("memcap_ray", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}

    def source(file: str) -> str:
        return loader.get_source(environment, file)[0].replace("\r\n", "\n")  # as a browser does before it hashes

    files = [*(f"{_FOLDER}/{file}" for file in _SHARED), *own]
    script, style = ("\n".join(source(file) for file in files if file.endswith(kind)) for kind in (".js", ".css"))
    script = f'"use strict";\n{script}'
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; base-uri 'none'; "
        f"form-action 'none'; require-trusted-types-for 'script'; {allowed}"
    )
    html = environment.get_template(template).render(script=script, style=style, policy=policy, **context)
    return html, policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
