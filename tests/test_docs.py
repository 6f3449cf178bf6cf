"""The docs agree with the code: the generated pages, the links, and the paths, names and commands that they cite."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from docs.generate import pages
from memcap_ray.cli.main import app
from memcap_ray.core.config import load_config
from memcap_ray.recipe import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_PATH = re.compile(
    r"(?<![\w/.=-])(?:[\w/]+\.py\b|(?:memcap_ray|tests|benchmarks|configs|jobs|serve|examples|docs)/[\w/.-]*)"
)
PACKAGE_FOLDER = re.compile(r"`((?:memory|cluster|models|data)/\w+/)`")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", text(page), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def shell_commands(page):
    """The arguments of each memcap command in the page's shell blocks."""
    script = "".join(re.findall(r"```sh\n(.*?)```", text(page), re.S)).replace("\\\n", " ")
    for line in re.findall(r"^(?:\w+=\S+ )*memcap (.*)", script, re.M):
        yield [word for word in shlex.split(line, comments=True) if word != "&"]


def parsed(arguments):
    """Parse a command line as memcap would, without running it, and return its parameters."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("memcap", arguments).params


def test_the_generated_pages_are_current():
    assert [path.name for path, expected in pages().items() if text(path) != expected] == [], "run `make docs`"


@each_page
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


@each_page
def test_source_paths_exist(page):
    named = [path.rstrip(".") for path in SOURCE_PATH.findall(text(page)) + PACKAGE_FOLDER.findall(text(page))]
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "memcap_ray" / path).exists())] == []


def test_the_commands_parse_and_their_configs_load():
    commands = [parsed(arguments) for page in PAGES for arguments in shell_commands(page)]
    with_config = [parameters for parameters in commands if parameters.get("config")]
    assert with_config
    for parameters in with_config:
        load_config(RunConfig, parameters["config"], parameters["overrides"] or ())


def test_the_papers_map_names_what_its_files_define():
    cells = re.findall(r"`([\w/]+\.py)`: (.*) \|", text(ROOT / "docs/reference/papers.md"))
    assert cells
    for path, names in cells:
        defined = re.findall(r"(?:def |class |self\.)(\w+)", text(ROOT / "memcap_ray" / path))
        assert set(re.findall(r"\w+", names)) <= set(defined), path
