import logging
from types import SimpleNamespace

import pytest

from memcap_ray.cluster import estimates
from memcap_ray.encoders.builtin import BuiltinEncoder
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.training.state import TrainingState
from tests import support


def on_disk(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.path.rglob(pattern) if file.is_file())


def test_the_features_take_the_disk_that_was_estimated(scenes):
    encoder = BuiltinEncoder()
    estimate = estimates.extraction(encoder, list(scenes.examples()), 1)
    assert estimate.disk == pytest.approx(on_disk(scenes.location / "features" / encoder.fingerprint), rel=0.1)


def test_a_model_and_its_checkpoints_take_the_disk_that_was_estimated(scenes, model, tmp_path):
    job = support.make_job(scenes, tmp_path)
    state = TrainingState(job.decoder(), job.settings.train, 1)
    sum(parameter.sum() for parameter in state.decoder.parameters()).backward()
    state.update()
    state.save(job.folder / "checkpoint")
    estimate = estimates.training(job, 1)
    assert estimate.disk == pytest.approx(on_disk(model.location, "weights.*"), rel=0.05)
    assert estimate.peak_disk == pytest.approx(estimate.disk + 2 * on_disk(job.folder), rel=0.05)

    larger = estimates.training(support.make_job(scenes, tmp_path, "train.batch_images=4096"), 1)
    assert estimate.memory < min(larger.memory, estimates.training(job, 2).memory)


def test_a_bank_takes_the_disk_that_was_estimated(scenes, model, bank):
    estimate = estimates.bank(model, KeyRecipe(), list(scenes.examples("train")), 256, 1)
    # One this small has no FAISS file, and so is what a large one's staged files are.
    assert estimate.peak_disk - estimate.disk == pytest.approx(on_disk(bank / "segments"), rel=0.15)


def test_a_long_job_is_announced_with_what_will_not_fit(scenes, tmp_path, monkeypatch, caplog):
    job = support.make_job(scenes, tmp_path / "new")
    with caplog.at_level(logging.INFO, "memcap"):
        caplog.clear()
        estimates.announce_training(job, 1)
        assert not caplog.text
        monkeypatch.setattr(estimates, "LONG_JOB_IMAGES", 1)
        monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=10))
        estimates.announce_training(job, 100_000)
    assert "of disk" in caplog.messages[0] and "GB of memory" in caplog.messages[0]
    assert "make room" in caplog.messages[1] and "fewer workers" in caplog.messages[2]
