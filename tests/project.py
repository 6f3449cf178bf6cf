"""A user's project, in the working folder: photos, the table of their titles, and the run that is made of them."""

import csv
import itertools
from pathlib import Path
from random import Random

from memcap_ray import Captioner
from memcap_ray.data.scenes import COLOURS, SceneObject, draw_scene

BANK = "run/memory"
SHAPES = ("circle", "square", "triangle", "ring")


def draw(file, colour, shape, seed=0):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    draw_scene([SceneObject("large", colour, shape, "centre")], Random(seed)).save(file)
    return str(file)


class Project:
    def __init__(self, cli, backbone):
        self.cli, self.backbone = cli, backbone
        self.titles = {}
        """The table, by file name. `run` saves it first."""
        self.add_photos(12)

    def add_photos(self, count):
        """Each title has a code that no other has."""
        numbers = range(len(self.titles), len(self.titles) + count)
        kinds = itertools.cycle(itertools.product(COLOURS, SHAPES))
        for number, (colour, shape) in zip(numbers, kinds, strict=False):
            draw(f"photos/{number}.png", colour, shape, number)
            self.titles[f"{number}.png"] = f"Acme {colour} {shape} ZX{number:04}"

    def save(self):
        with Path("titles.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "caption"), *self.titles.items()])

    def try_run(self, *settings, out="run", method="ngram"):
        self.save()
        source = "data.source=titles.csv", "data.images=photos", f"out={out}"
        return self.cli("run", "auto", *source, f"encoder.backbone={self.backbone}", f"method={method}", *settings)

    def run(self, *settings, out="run", method="ngram"):
        done = self.try_run(*settings, out=out, method=method)
        assert done.code == 0, done.err
        return done

    def command(self, *arguments):
        done = self.cli(*arguments)
        assert done.code == 0, done.err
        return done

    @property
    def captioner(self):
        return Captioner.load(memory=BANK)

    def held(self):
        """Return the bank's first captions, by id."""
        return {record.id: record.captions[0] for record in self.captioner.list_memory(limit=None).records}
