import json

import pytest
import torch

from memcap_ray import Captioner, InputError
from memcap_ray.building.banks import build_bank
from memcap_ray.data.dataset import Dataset
from memcap_ray.encoders.pretrained import VisionTowerEncoder, join_fp16, split_fp16
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.models import store
from memcap_ray.models.config import PretrainedConfig, with_prompt
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import Subwords, first_sentences
from tests import support, tiny_hub


@pytest.fixture(autouse=True)
def _tiny_backbone(monkeypatch, pretrained_model):
    monkeypatch.setattr(store, "IMAGE_BACKBONE", pretrained_model.manifest.encoder.backbone)


@pytest.mark.parametrize(
    "source", ["hf:a/b@v1", "openai:a/b:7b", "hf:a/b?prompt=Why?&tiles=no", "hf:a/b?tiles=true&bits=4&prompt=Read it"]
)
def test_a_name_with_its_settings_is_written_as_it_was_read(source):
    assert PretrainedConfig(**PretrainedConfig.fields_of(source)).source == source
    assert PretrainedConfig.fields_of(with_prompt(source, "New?")) == PretrainedConfig.fields_of(source) | {
        "prompt": "New?"
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [("openai:", "needs the name"), ("openai:a?bits=4", "only for a model that runs here"), ("hf:a?tile=true", "tile")],
)
def test_a_bad_setting_after_a_name_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        Model.load(source)


def test_stored_tower_features_lose_next_to_nothing():
    vectors = torch.randn(50, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 3, 8)
    torch.testing.assert_close(join_fp16(split_fp16(vectors)), vectors, rtol=1e-6, atol=1e-9)


def test_subwords_group_into_whole_words_and_sentences():
    subwords = Subwords(tiny_hub.tokenizer(), 330, " ")
    pieces = subwords.pieces("A 3.5 mm dog 's ring, 红色. We see <s>!")
    spans = subwords.spans(pieces)
    assert [(span.word, span.sentence) for span in spans] == [
        *((word, 0) for word in ["A", "3.5", "mm", "dog's", "ring", ",", "红", "色", "."]),
        *((word, 1) for word in ["We", "see", "<", "s", ">", "!", "<end>"]),
    ]
    assert [place for span in spans for place in span.places] == list(range(len(pieces)))
    assert subwords.render(first_sentences(subwords, pieces, 1)) == "A 3.5 mm dog's ring, 红色."
    assert len({subwords.spelling(token) for token in range(len(subwords))}) == len(subwords)


def test_a_new_prompt_needs_no_rebuild(pretrained_model, scenes, tmp_path):
    name = f"hf:{pretrained_model.manifest.encoder.captioner}"
    plain, other = Model.load(name), Model.load(f"{name}?prompt=Why?")
    assert plain.manifest.encoder_fingerprint == other.manifest.encoder_fingerprint
    bank = support.make_bank(other, tmp_path / "bank", dataset=scenes, limit=4)
    own_bank = support.make_bank(plain, tmp_path / "own", dataset=scenes, limit=4)
    images = [example.image for example in scenes.examples("test")][:2]
    assert Captioner.load(name, bank).caption(images) == Captioner.load(name, own_bank).caption(images)
    with pytest.raises(InputError, match="cannot hold <image>"):
        Model.load(f"{name}?prompt=<image>")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "the architecture 'bert'"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "theirs.Model"}}, "needs code of its own"),
        ({"model_type": "llava"}, "cannot load the Hugging Face model"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        Model.load(f"hf:{tmp_path}")


def test_a_run_and_every_memory_command_see_each_image_once(pretrained_model, scenes, cli, tmp_path, monkeypatch):
    encoder, out = pretrained_model.manifest.encoder, tmp_path / "run"
    rows = [
        {"image": example.image, "split": example.split, "captions": example.captions} for example in scenes.examples()
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [
        *("run", "pretrained", f"data.source={tmp_path}/rows.jsonl", f"out={out}", "memory.images=24"),
        *(f"model.pretrained.name={encoder.captioner}", f"encoder.backbone={encoder.backbone}"),
        *("decode.max_tokens=24", "memory.tune.images=4", "evaluate={images: 4, meteor: false}"),
    ]
    result = cli(*arguments)
    assert result.code == 0, result.err
    assert [version["images"] for version in edits.log(out / "memory")] == [24, 24]
    at_once = build_bank(
        tmp_path / "at once",
        out / "model",
        Dataset(out / "dataset"),
        recipe=Bank(out / "memory").manifest.word_index.key,
        limit=24,
    )
    assert at_once.shares_keys_with(Bank(out / "memory"))
    report = json.loads((out / "report.json").read_text())
    assert report["CIDEr"] > report["no_memory"]["CIDEr"] + 50
    assert [file.name for file in (out / "model").iterdir()] == ["manifest.json"]
    assert "has another prompt" in cli(*arguments, "model.pretrained.prompt=Why?").err

    name, bank, image = f"hf:{encoder.captioner}", out / "memory", rows[-1]["image"]
    model, data = ("--model", name), ("--data", out / "dataset")
    with monkeypatch.context() as patch:
        patch.setattr(VisionTowerEncoder, "encode", None)
        scored = cli("evaluate", *model, *data, "--memory", bank, "--limit", 4, "--no-meteor", "--out", tmp_path)
        assert "With memory" in scored.out
        for command in (
            ("add", bank, *model, *data, "--split", "val", "--limit", 4),
            ("rebuild", bank, "--model", f"{name}?prompt=Why?", "--out", tmp_path / "other"),
            ("build", tmp_path / "new", *model, *data, "--limit", 8),
            ("tune", tmp_path / "new", *model, *data, "--limit", 2, "--no-vote"),
        ):
            assert cli("memory", *command).code == 0
    assert cli("memory", "correct", bank, *model, "--image", image, "--caption", "Mine.", "--id", "fix").code == 0
    assert cli("caption", image, "--memory", bank).out == f"{image}\tMine.\n"
    assert "were not trained by memcap" in cli("memory", "remove", bank, "fix").out
