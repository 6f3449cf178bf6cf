"""A method is one class and one entry in `METHODS`. Nothing else needs to know of it."""

import json
from pathlib import Path

import pytest

from memcap_ray import Captioner, methods
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.settings import MethodSettings
from memcap_ray.methods.base import Candidate, Method, Proposal
from tests.project import BANK, draw
from tests.serving.conftest import client_of  # noqa: F401


class OpeningSettings(MethodSettings):
    METHOD = "opening"

    words: int = 1


class Opening(Method):
    """Shouts the first words of the nearest example's caption."""

    Settings = OpeningSettings

    def propose(self, settings, config, evidence):
        openings = (query.images[0].captions[0].split()[: settings.words] for query in self.queries)
        return [Proposal([Candidate(" ".join(words).upper())]) for words in openings]

    @classmethod
    def steps(cls, memory, config):
        return [[{"words": count} for count in (1, 2)]]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", [*methods.METHODS, Opening])


def test_python_the_command_line_and_http_caption_with_it_and_tuning_tunes_it(project, client_of):  # noqa: F811
    project.run()
    image = draw("new.png", "red", "circle", seed=99)
    project.command("memory", "set", BANK, "--method", "opening")
    assert Captioner.load(memory=BANK).caption(image) == "ACME"
    assert json.loads(project.command("caption", image, "--memory", BANK, "--json").out)["caption"] == "ACME"
    http = client_of(model="run/model", memory=BANK)
    answer = http.post("/v1/caption?evidence=true", content=Path(image).read_bytes())
    assert answer.json()["caption"] == "ACME"

    project.command("memory", "tune", BANK, "--data", "run/dataset")
    assert (Bank(BANK).manifest.method, Bank(BANK).manifest.method_settings["words"]) == ("opening", 2)


def test_the_rules_and_an_images_own_caption_stand_around_it(project):
    project.run()
    project.command("memory", "set", BANK, "--method", "opening")
    assert project.captioner.caption(draw("new.png", "red", "circle", seed=99), prefix="New") == "New ACME"
    assert project.captioner.caption("photos/0.png") == project.titles["0.png"]
