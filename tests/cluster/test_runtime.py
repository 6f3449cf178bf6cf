import os
import sys
from pathlib import Path

import pytest
import ray


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_private_cluster_has_what_keeps_ray_from_calling_out(ray_cluster):
    @ray.remote(num_cpus=0)
    def surroundings():
        raylet = Path(f"/proc/{os.environ['RAY_RAYLET_PID']}/environ").read_text()
        return dict(pair.split("=", 1) for pair in raylet.split("\0") if pair), Path.home()

    daemons, workers_home = ray.get(surroundings.remote())
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert (daemons["RAY_USAGE_STATS_ENABLED"], daemons["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled")
    assert (Path(daemons["HOME"]) / "ray_bootstrap_config.yaml").exists()
    assert list(Path(daemons["HOME"]).glob("ray/session_*/sockets/raylet"))
    assert Path(daemons["HOME"]) != Path.home() == workers_home
