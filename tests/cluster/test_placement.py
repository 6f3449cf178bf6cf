"""On a cluster that declares GPUs, some of them taken, every job runs or is refused at once. No hardware is needed.

Each cluster is a program of its own, since the other tests share one that has no GPUs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
import ray

from memcap_ray.cluster import resources
from memcap_ray.cluster.pool import run_on_pool
from memcap_ray.cluster.resources import assigned_device, planned
from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.errors import InputError
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.launch import fit_gpus

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_every_job_runs_or_is_refused(gpus, model, bank):
    command = [sys.executable, "-m", "tests.cluster.test_placement", str(gpus), model.source, str(bank)]
    environment = os.environ | {
        "RAY_OVERRIDE_RESOURCES": f'{{"GPU": {gpus}}}',
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "constructor arguments" not in done.stdout + done.stderr


def take(*shares):
    groups = [ray.util.placement_group([{"GPU": share}]) for share in shares]
    assert all(group.wait(30) for group in groups)
    return groups


def plan(**asked):
    with planned(**asked) as made:
        return made.workers, made.gpus


def pool_gpus():
    def worker(device):
        return lambda batch: pa.table({"gpus": [len(ray.get_gpu_ids())]})

    [rows] = run_on_pool(worker, [pa.table({"id": [0]})])
    return rows["gpus"][0].as_py()


def served(model, bank, **settings):
    config, share = fit_gpus(ServeConfig(model=model, memory=bank, **settings))
    return config.max_replicas, share


def one_gpu(model, bank):
    from memcap_ray.cluster.jobs.training import train_on_cluster
    from memcap_ray.cluster.ray_runtime import RayRuntime
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.models.store import Model
    from memcap_ray.tracking import Tracker
    from tests.support import make_job

    assert served(model, bank) == (1, 1) and served(model, bank, max_replicas=4) == (4, 0.25)
    assert served(model, bank, shard_gpus=0.25, max_replicas=4) == (2, 0.25)
    loaded = Model.load(model)
    with tempfile.TemporaryDirectory() as out:
        job = make_job(Dataset(loaded.manifest.training["dataset"]), out, "train.epochs=1", "train.gpu=true")
        train_on_cluster(job, Tracker("", None))
        assert Model.load(f"{out}/model")
    os.environ["RAY_ADDRESS"] = "auto"
    assert (
        RayRuntime().decode(lambda model, memory: len(ray.get_gpu_ids()), loaded, None) == 1
    )  # as soon as training is over

    take(0.5)
    assert plan() == (1, 0) and pool_gpus() == 0
    with pytest.raises(InputError, match="needs 1 GPUs, and the cluster has 1, of which 0 can be had now"):
        plan(gpu=True)
    assert served(model, bank) == (1, 0.5)


def two_gpus(model, bank):
    assert plan() == (2, 1)
    take(0.6, 0.6)  # they cannot share a device, so 0.8 is free, and no more than 0.4 in one piece
    assert plan()[1] == 0
    with pytest.raises(InputError, match=r"2 shard actors need 0\.5 of a GPU each, and the cluster has room for 0"):
        served(model, bank, shard_gpus=0.5)
    assert served(model, bank, shard_gpus=0.4) == (1, 0)  # the shards fill both, and the captioner takes the CPU
    assert served(model, bank, max_replicas=2) == (2, 0.25)


def eight_gpus(model, bank):
    take(1, 1, 0.6, 0.6)
    assert plan() == (4, 1) and plan(workers=3) == (3, 1) and plan(at_most=2) == (2, 1)
    with pytest.raises(InputError, match="needs 5 GPUs, and the cluster has 8, of which 4 can be had now"):
        plan(workers=5)
    assert served(model, bank, max_replicas=4) == (4, 1) and served(model, bank, max_replicas=8) == (8, 0.5)


def test_a_worker_that_reserved_no_gpu_uses_none(monkeypatch):
    for ids, problem, device in (([], None, "cpu"), ([3], None, "cuda"), ([3], "it cannot compute", "cpu")):
        monkeypatch.setattr(resources, "gpu_problem", lambda _, problem=problem: problem)
        monkeypatch.setattr("ray.get_gpu_ids", lambda ids=ids: ids)
        assert assigned_device() == device


if __name__ == "__main__":
    resources.PLACING_SECONDS = 1.5
    with cluster():
        {"1": one_gpu, "2": two_gpus, "8": eight_gpus}[sys.argv[1]](*sys.argv[2:])
