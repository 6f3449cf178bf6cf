import pytest

from memcap_ray import InputError
from memcap_ray.cluster.resources import plan_for

LAPTOP, GPU_NODE, HEAD = {"CPU": 2}, {"CPU": 32, "GPU": 4}, {}


@pytest.mark.parametrize(
    ("nodes", "free", "workers", "per_node", "gpu", "expected"),
    [
        ([LAPTOP], 2, None, 1, None, (1, 2, 0)),
        ([LAPTOP], 2, None, 8, None, (2, 1, 0)),
        ([LAPTOP], 2, 5, 1, None, (5, 1, 0)),
        ([LAPTOP], 0, 2, 1, None, (2, 1, 0)),
        ([HEAD, GPU_NODE, GPU_NODE], 64, None, 8, None, (8, 8, 1)),
        ([HEAD, GPU_NODE, GPU_NODE], 64, None, 8, False, (16, 4, 0)),
    ],
)
def test_a_plan_fits_what_is_free(nodes, free, workers, per_node, gpu, expected):
    plan = plan_for(nodes, free, workers, per_node, None, gpu)
    assert (plan.workers, plan.threads, plan.gpus) == expected
    assert plan.workers * plan.cpus <= 0.75 * free


@pytest.mark.parametrize(("nodes", "workers"), [([LAPTOP], None), ([GPU_NODE], 5)])
def test_gpus_that_are_not_there_are_refused(nodes, workers):
    with pytest.raises(InputError, match="GPUs, and the cluster has"):
        plan_for(nodes, 2, workers, 1, None, True)
