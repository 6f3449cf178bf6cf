"""A bank from `run auto` whose titles have a brand and a model's name, which no photo shows."""

import csv
import random
from types import SimpleNamespace

from memcap_ray import Captioner

MODELS = {"Acme": "Terra", "Red Rock": "Nimbus", "Zenith": "Orbit", "Bolt": "Vega", "Kite": "Lyra"}


def write_table(file, rows):
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def make_shop(cli, siglip, scenes, folder):
    chance, rows = random.Random(0), []
    for example in scenes.sample("train", 60):
        brand, [thing] = chance.choice(list(MODELS)), example.truth["objects"]
        colour = thing["colour"].title()
        title = f"{brand} {MODELS[brand]} {colour} {thing['shape'].title()} Sticker"
        cost = f"{chance.random() * 1000:.4f}"
        rows.append({"image": example.image, "caption": title, "Brand": brand, "colour": colour, "cost": cost})
    table = write_table(folder / "titles.csv", rows)
    done = cli("run", "auto", f"data.source={table}", f"out={folder / 'run'}", f"encoder.backbone={siglip}")
    assert done.code == 0, done.err
    bank = folder / "run" / "memory"
    return SimpleNamespace(bank=bank, rows=rows, done=done, captioner=Captioner.load(memory=bank))
