"""In a bank of tag lists, each tag is one unit, however the list was typed or saved."""

from pathlib import Path

import pytest

from memcap_ray.text.tags import split_tags
from tests.project import draw

TAGS = ["high heels", "still life", "from side", "1,000 pieces", "19,99"]


@pytest.mark.parametrize("separator", [",", "; ", "、"])
def test_captions_have_the_examples_separator_and_only_their_whole_tags(project, separator):
    lists = {
        name: [*title.split()[:3], TAGS[number % 5]] for number, (name, title) in enumerate(project.titles.items())
    }
    project.titles = {name: separator.join(tags) for name, tags in lists.items()}
    project.run()
    known, captioner = {tag for tags in lists.values() for tag in tags}, project.captioner
    images = [draw(Path("new", f"{shape}.png"), "red", shape, seed=99) for shape in ("circle", "square", "ring")]
    for caption in captioner.caption(images, unsure="keep"):
        tags = split_tags(caption, separator)
        assert len(tags) > 1 and set(tags) <= known and separator.join(tags) == caption

    for caption in captioner.caption([*images, "photos/0.png"], prefix="mine", require="on sale", ban="acme"):
        tags = split_tags(caption, separator)
        assert tags[0] == "mine" and "on sale" in tags and set(tags) - {"mine", "on sale"} <= known - {"Acme"}
        assert separator.join(tags) == caption
