"""Write what this version stores, for later versions to open. Run it whenever a format version is raised:

python -m tests.compat.make_stored tests/compat/stored/NAME [KIND ...]
"""

import json
import shutil
import sys
from pathlib import Path

from memcap_ray import Captioner
from memcap_ray.memory.bank.edits import set_mixing
from memcap_ray.memory.settings import KeyRecipe, Mixing
from tests import support

WORK = Path("/tmp/memcap-example")
"""Stored files record where they were made, so that is nobody's own folder."""
SMALLER = ["model.lstm.hidden=16", "model.imap.hidden_width=12", "model.transformer.width=16", "train.epochs=40"]


def make(out, kinds):
    shutil.rmtree(WORK, ignore_errors=True)
    dataset = support.make_scenes(WORK / "dataset", train=8, val=2, test=2, max_objects=1, captions=2)
    known = [setting for setting in SMALLER if "transformer" in kinds or "transformer" not in setting]
    models = {kind: support.train_here(dataset, WORK / kind, f"model.kind={kind}", *known) for kind in kinds}
    first, key = models[kinds[0]], KeyRecipe(kind="image_aware", context_dims=8)
    bank = support.make_bank(first, WORK / "memory", key=key)
    vote = {"consensus": {"images": 4, "beams": 4}} if "consensus" in Mixing.model_fields else {}
    set_mixing(bank, Mixing(k=4, weight=0.9, gate={"bias": 1, "nearest": -1}, **vote))
    captioner, examples = Captioner.load(first.location, bank), list(dataset.examples())
    captioner.add([examples[8].image], ["A runway."], ids=["added"])
    captioner.correct(examples[-1].image, "Part AB-1234.", id="corrected")
    captioner.remove(examples[0].id)

    files = [example.image for example in examples]
    expected = {kind: Captioner.load(model.location).caption(files) for kind, model in models.items()}
    expected = {"models": expected, "memory": captioner.caption(files), "captions": [e.captions for e in examples]}
    (WORK / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.copytree(WORK, out, ignore=shutil.ignore_patterns("checkpoints", ".lock"))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    make(sys.argv[1], sys.argv[2:] or ["lstm", "imap", "transformer"])
