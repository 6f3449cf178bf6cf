"""Settings that follow the data and the hardware, and configs that are refused before any work."""

import pytest

from memcap_ray.core.config import load_config
from memcap_ray.core.storage import Location
from memcap_ray.models.folder import Architecture, ModelManifest
from memcap_ray.pipeline import auto
from memcap_ray.pipeline.sizing import fitted
from memcap_ray.recipe import RunConfig


def test_imap_follows_the_paragraphs_and_the_hardware_but_what_is_set_stays(paragraphs):
    config = load_config(RunConfig, "imap", ["model.imap.hidden_width=20"])
    on_cpu, on_gpu = (fitted(config, paragraphs, has_gpu) for has_gpu in (False, True))
    assert (on_cpu.model.max_sentences, on_cpu.model.imap.hidden_width, on_cpu.train.epochs) == (3, 20, 30)
    assert on_cpu.decode.max_sentences == 3
    assert (on_cpu.model.imap.max_attention_steps, on_gpu.model.imap.max_attention_steps) == (1, 4)

    stored = ModelManifest(
        architecture=Architecture(model=on_gpu.model),
        encoder=on_gpu.encoder,
        encoder_fingerprint="",
        decode={},
        training={"settings": on_gpu.model_dump(mode="json")},
    )
    assert fitted(config, paragraphs, has_gpu=False, stored=stored) == on_gpu


@pytest.mark.parametrize(("data", "kind"), [("paragraphs", "imap"), ("scenes", "lstm")])
def test_run_auto_trains_imap_on_paragraphs_and_the_lstm_on_sentences(request, monkeypatch, tmp_path, data, kind):
    monkeypatch.setattr(auto, "TRAIN_FROM", 40)
    config = load_config(RunConfig, "auto", ["encoder.kind=builtin"])
    chosen = auto.first_config(config, request.getfixturevalue(data), Location(tmp_path))
    assert (chosen.model.kind, chosen.model.imap.whole_image, chosen.model.reads_phrases) == (
        kind,
        kind == "imap",
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run imap_small encoder.kind=grid", "encoder.kind=grid gives none"),
        ("study ablation imap", "encoder.kind=grid gives none"),
        ("run imap decode.unsure=omit memory.tune.enabled=false", "needs a tuned bank"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_its_data_is_read(cli, tmp_path, arguments, message):
    refused = cli(*arguments.split(), f"data.source={tmp_path / 'none.csv'}", f"out={tmp_path / 'run'}")
    assert refused.code == 2 and message in refused.err and not list(tmp_path.iterdir())
