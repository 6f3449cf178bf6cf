"""Write what this version stores, for later versions to open. Run it whenever a format version is raised:

python -m tests.compat.make_stored tests/compat/stored/NAME [KIND ...]
"""

import json
import shutil
import sys
from pathlib import Path

from memcap_ray import Captioner
from memcap_ray.inference import all_encoded, caption_features, decode_config, encode_images
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from tests import support

WORK = Path("/tmp/memcap-example")
"""Stored files record where they were made, so that is nobody's own folder."""
SMALLER = ["model.lstm.hidden=16", "model.imap.hidden_width=12", "model.transformer.width=16", "train.epochs=40"]


def composed(model_folder, bank, files):
    """What the bank says when a correction answers for its image and an example does not, as in every release."""
    model = Model.load(model_folder)
    return composed_from(model, bank, all_encoded(encode_images(model, files)))


def composed_from(model, bank, features):
    memory = Memory.of(model, Bank(bank))
    said = caption_features(model, features, decode_config(model), memory, own_captions=False)
    pairs = zip(memory.corrections(features), said, strict=True)
    return [match.record.captions[0] if match else caption.caption for match, caption in pairs]


def make(out, kinds):
    shutil.rmtree(WORK, ignore_errors=True)
    dataset = support.make_scenes(WORK / "dataset", train=8, val=2, test=2, max_objects=1, captions=2)
    known = [setting for setting in SMALLER if "transformer" in kinds or "transformer" not in setting]
    models = {kind: support.train_here(dataset, WORK / kind, f"model.kind={kind}", *known) for kind in kinds}
    first, key = models[kinds[0]], KeyRecipe(kind="image_aware", context_dims=8)
    bank = support.make_bank(first, WORK / "memory", key=key)
    set_method(bank, Mixing(k=4, weight=0.9, consensus={"images": 4, "beams": 4}))
    captioner, examples = Captioner.load(first.location, bank), list(dataset.examples())
    captioner.add([examples[8].image], ["A runway."], ids=["added"])
    captioner.correct(examples[-1].image, "Part AB-1234.", id="corrected", teach=True)
    captioner.remove(examples[0].id)

    files = [example.image for example in examples]
    expected = {kind: Captioner.load(model.location).caption(files) for kind, model in models.items()}
    said = composed(first.location, bank, files)
    expected = {"models": expected, "memory": said, "captions": [example.captions for example in examples]}
    (WORK / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.copytree(WORK, out, ignore=shutil.ignore_patterns("checkpoints", ".lock"))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    make(sys.argv[1], sys.argv[2:] or ["lstm", "imap", "transformer"])
