"""The guide to paragraphs, with its commands as they are printed, in a network of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from mlflow import MlflowClient

from benchmarks.cluster.testbed import CHECKOUT, ISOLATE, QUIET
from memcap_ray.memory.bank.store import Bank

pytestmark = pytest.mark.cluster

TAUGHT = "A pacemaker overlies the left chest. The lungs are clear."
QUICK = "encoder.grid=2 train.epochs=3 memory.tune.weights=[0.9] memory.tune.temperatures=[] memory.tune.consensus=[]"


def lay_out(folder, paragraphs):
    """Put the files that the guide names into a folder. The file to grow from names no splits."""
    (folder / "jobs").symlink_to(CHECKOUT / "jobs")
    (folder / "images").mkdir()
    rows = []
    for number, example in enumerate(paragraphs.examples()):
        shutil.copy(example.image, folder / "images" / f"{number}.png")
        rows.append({"image": f"{number}.png", "caption": example.captions[0], "split": example.split})
    new, *more = [row for row in rows if row["split"] == "train"][:25]
    shutil.copy(folder / "images" / new["image"], folder / "new.png")
    (folder / "reports.jsonl").write_text("\n".join(json.dumps(row) for row in rows if row not in (new, *more)))
    (folder / "more.jsonl").write_text(
        "\n".join(json.dumps({"image": row["image"], "caption": row["caption"]}) for row in more)
    )


def follow(script, folder):
    """Run the script, and return all that it printed. Whatever it starts ends with it."""
    with tempfile.TemporaryDirectory(
        prefix="mc", dir="/tmp", ignore_cleanup_errors=True
    ) as home:  # sockets' paths are short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes cloud metadata addresses
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | QUIET
        environment |= {"HOME": home, "RAY_TMPDIR": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(CHECKOUT)}
        with (folder / "log").open("w") as log:  # a daemon would hold a pipe open
            command = [*ISOLATE, "bash", "-ec", f"ip link set lo up\n{script}"]
            done = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, timeout=1500)
    assert done.returncode == 0, (folder / "log").read_text()[-6000:]
    return (folder / "log").read_text()


def test_the_guide_leads_from_a_table_to_a_served_imap_that_can_be_taught(paragraphs, siglip, tmp_path):
    needs = "ip link set lo up && curl --version && openssl version"
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "sh", "-c", needs], capture_output=True).returncode:
        pytest.skip("it needs curl, openssl, iproute2, and leave to make namespaces")
    lay_out(tmp_path, paragraphs)
    script = "".join(re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/guides/paragraphs.md").read_text(), re.S))
    printed = follow(
        script.replace("out=runs/reports", f"out=runs/reports encoder.backbone={siglip} {QUICK}"), tmp_path
    )

    out = tmp_path / "runs/reports"
    report, bank = json.loads((out / "report.json").read_text()), Bank(out / "memory")
    assert (report["split"], report["config"]["model"]["kind"], bank.manifest.method) == ("test", "imap", "mixture")
    assert report["config"]["model"]["max_sentences"] == 3 and "Ray Train" in printed
    assert [row["images"] for row in report["memory_scale"]] == [3, 6, 12, 23]

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiment = client.get_experiment_by_name("memcap").experiment_id
    [run] = client.search_runs([experiment], f"tags.job = 'run' and tags.folder = '{out}'")
    assert {"samples.json", "memory-scale.png"} <= {file.path for file in client.list_artifacts(run.info.run_id)}

    assert "24 added" in printed and re.search(r"[1-6] of the 6 captions changed", printed)
    assert bank.manifest.counts.images == 23 + 24 + 1
    first, *_, last = re.findall(r'"new.png","caption":"(.*?)"', printed)
    assert first and first != last == TAUGHT
