"""Fails when a new Ray has changed something private that memcap relies on."""

from pathlib import Path

import pytest
import ray

from memcap_ray.cluster import ray_internals as ours

UPGRADE = f"Ray {ray.__version__} has changed: update memcap_ray/cluster/ray_internals.py or runtime.py"


@pytest.mark.parametrize(
    ("module", "text"),
    [
        *(("ray._private.ray_constants", f"\n{name} = ") for name in ours.CONSTANTS),
        ("ray._private.services", "ray_constants.ENABLE_RAY_CLUSTER"),
        ("ray._private.worker", "ray_constants.RAY_DISABLE_WORKER_LOG_PREFIX"),
        ("ray.dashboard.modules.usage_stats.usage_stats_head", "~/ray_bootstrap_config.yaml"),
        (ours.CLEANER_LOGGER, "logging.getLogger(__name__)"),
        (ours.CLEANER_LOGGER, ours.CLEANER_THREAD),
        (ours.CALLBACK_LOGGER, "logging.getLogger(__name__)"),
        (ours.CALLBACK_LOGGER, ours.STOP_FAILURE),
        ("ray.serve.context", "def _get_global_client("),
        ("ray.serve._private.client", "def http_config("),
        ("ray.serve._private.client", "def get_serve_details("),
    ],
)
def test_ray_still_has_the_name(module, text):
    source = Path(ray.__file__).parents[1] / f"{module.replace('.', '/')}.py"
    assert source.exists() and text in source.read_text(), UPGRADE
