"""The published figures: the tables that each benchmark printed, and their places in the docs.

A page asks for the second table of `python -m benchmarks speed folder` with these two lines, and gets it between them:

    <!-- speed folder, table 2 -->
    <!-- end -->
"""

import json
import re
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("figures.json")
_TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
_PLACE = re.compile(r"(<!-- (?P<part>[\w .]+), table (?P<number>\d+) -->\n).*?(<!-- end -->)", re.DOTALL)


def recorded() -> dict[str, Any]:
    return json.loads(FILE.read_text(encoding="utf-8"))


def record(part: str, output: str, provenance: dict[str, str]) -> None:
    """Keep the Markdown tables in a benchmark's output, in place of those of its last run."""
    tables = [table.splitlines() for table in _TABLE.findall(output)]
    figures = recorded() | {part: provenance | {"tables": tables}}
    text = json.dumps(dict(sorted(figures.items())), ensure_ascii=False, indent=2)
    FILE.write_text(f"{text}\n", encoding="utf-8")


def with_figures(page: str, figures: dict[str, Any]) -> str:
    """Return a page with the recorded tables in their places. A part's first table comes with its command."""

    def filled(place: re.Match) -> str:
        run, number = figures[place["part"]], int(place["number"])
        command = ["```sh", run["command"], "```", ""] if number == 1 else []
        return "\n".join([place[1], *command, *run["tables"][number - 1], "", place[4]])

    return _PLACE.sub(filled, page)
