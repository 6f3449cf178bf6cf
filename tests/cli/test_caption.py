"""`memcap caption` without --out."""

import json
import shutil
import sys

from memcap_ray import Captioner, inference
from memcap_ray.cli.caption import evidence_text
from memcap_ray.memory.bank.edits import set_method
from memcap_ray.memory.evidence import Caption, Token, Word
from memcap_ray.memory.settings import Consensus
from memcap_ray.methods.mixture import Mixing


def test_a_folder_is_captioned_without_its_subfolders_with_the_banks_own_model(cli, model, bank, scenes, tmp_path):
    files = [tmp_path / name for name in ("a.png", "b/c/d.png", "e.png")]
    for file, example in zip(files, scenes.examples(), strict=False):
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(example.image, file)
    del files[1]
    captions = Captioner.load(model.source, bank).caption(files)
    printed = cli("caption", tmp_path, "--memory", bank).out.splitlines()
    assert printed == [f"{file}\t{caption}" for file, caption in zip(files, captions, strict=True)]


def test_evidence_shows_the_nearest_images_vote(cli, model, bank, scenes, tmp_path):
    memory, image = shutil.copytree(bank.path, tmp_path / "memory"), next(scenes.examples("test")).image
    set_method(memory, Mixing(k=8, consensus=Consensus(images=4, beams=3)))
    vote = Captioner.load(model.source, memory).explain(image).consensus
    printed = cli("caption", image, "--memory", memory, "--evidence").out
    assert f"(agreement {vote.agreement:.2f})" in printed
    assert all(f"similarity {voter.similarity:.3f}, {voter.image_id}: " in printed for voter in vote.voters)


def test_a_caption_can_be_cut_short(cli, model, scenes):
    image = next(scenes.examples("test")).image
    assert len(cli("caption", image, "--model", model.source, "--max-tokens", 2).out.split("\t")[1].split()) == 2


def test_each_subword_has_a_row_of_its_own():
    word = Word("runway", 0, [], [Token(" run", 0.5, 0.5), Token("way", 0.25, 0.25)])
    rows = [line.split("|")[1:3] for line in evidence_text(Caption("runway", [word])).splitlines()[2:-1]]
    assert [[cell.strip() for cell in row] for row in rows] == [["runway [run]", "0.50"], ["runway [way]", "0.25"]]


def test_ids_are_printed_a_batch_at_a_time(cli, model, bank, scenes, monkeypatch):
    ids, printed = [example.id for example in scenes.sample("train", 40)], []
    expected = [caption.to_dict() for caption in Captioner.load(model.source, bank).explain_ids(scenes.location, ids)]

    def noting(*given, real=inference.caption_features):
        printed.append(sys.stdout.getvalue().count("\n"))
        return real(*given)

    monkeypatch.setattr(inference, "caption_features", noting)
    lines = cli("caption", *ids, "--data", scenes.location, "--memory", bank, "--evidence", "--json").out.splitlines()
    assert list(map(json.loads, lines)) == [{"image": id, **said} for id, said in zip(ids, expected, strict=True)]
    assert printed == [0, 32]
