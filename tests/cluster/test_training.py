import os
import signal

import pytest

from memcap_ray.cluster.jobs.training import train_on_cluster
from memcap_ray.models.store import Model
from tests.support import make_job, train_here


class DiesOnce:
    """A tracker through which the worker kills itself, the first time that it reports its second epoch."""

    def __init__(self, marker):
        self.marker = marker

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def metrics(self, values, step):
        with self.marker.with_suffix(".log").open("a") as file:
            file.writelines(f"{name} {step}\n" for name in values if name.endswith("val_CIDEr"))
        if "xe/val_CIDEr" in values and step == 2 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def test_imap_on_two_workers_one_of_them_killed_equals_one_worker(ray_cluster, paragraphs, tmp_path):
    # A large epsilon makes rows, and so the two workers, halt after different numbers of attention steps.
    settings = ["model.kind=imap", "model.imap.max_attention_steps=3", "model.imap.epsilon=0.25", "train.images=24"]
    settings += ["train.epochs=3", "train.learning_rate=0.003", "scst={epochs: 1, batch_images: 12, samples: 2}"]
    job = make_job(paragraphs, tmp_path / "two", *settings, "train.workers=2")
    train_on_cluster(job, DiesOnce(tmp_path / "died"))
    epochs = (tmp_path / "died.log").read_text().replace("/val_CIDEr", "").splitlines()
    assert (tmp_path / "died").exists()
    assert epochs == ["xe 1", "xe 2", "xe 3", "scst 0", "scst 1"]

    train_here(paragraphs, tmp_path / "one", *settings)
    one_worker, two_workers = (Model.load(tmp_path / name / "model-xe") for name in ("one", "two"))
    losses = [[row["loss"] for row in model.manifest.training["xe"]["curve"]] for model in (one_worker, two_workers)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert Model.load(tmp_path / "two" / "model").manifest.training["scst"]["curve"][-1]["reward"] > 0
