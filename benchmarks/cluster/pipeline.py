"""Every stage on the testbed, with all its files in S3, against the same commands on one machine and its disk."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from benchmarks.cluster.s3_server import BUCKET
from benchmarks.cluster.testbed import CHECKOUT, Node, Testbed, report
from memcap_ray.core.storage import Location
from memcap_ray.data.importer import import_dataset
from memcap_ray.data.scenes import ScenesConfig, generate_scenes

S3 = Location(f"s3://{BUCKET}")
CONFIG = {
    "encoder": {"kind": "builtin"},
    "model": {
        "min_count": 1,
        "lstm": {"embedding": 16, "hidden": 48, "attention": 16},
        "imap": {f"{part}_width": 16 for part in ("embedding", "hidden", "topic", "slot", "attention")},
    },
    "train": {"epochs": 2, "batch_images": 16, "learning_rate": 0.02, "workers": 2, "threads": 1},
    "scst": {"epochs": 1, "batch_images": 64, "samples": 2},
    "memory": {"tune": {"ks": [8], "consensus": []}},
    "decode": {"max_tokens": 24},
    "evaluate": {"meteor": False},
}
SCORES = "CIDEr", "BLEU-4", "ROUGE-L", "no_memory", "controls", "mixing"


def write_sources(folder: Path, images: int) -> Location:
    """Write a config, and two tables of scenes with their images, in `folder` and in S3."""
    local = Location(folder / "single")
    (local / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    for name, train, seed in (("first", images, 0), ("more", 24, 1)):
        scenes = generate_scenes(ScenesConfig(train=train, val=16, test=16, seed=seed), folder / name, name)
        for example in scenes.examples():
            Location(example.image).copy_to(local / f"{name}/{example.split}/{Path(example.image).name}")
        rows = (
            {
                "image": f"{example.split}/{Path(example.image).name}",
                "captions": example.captions,
                "split": example.split,
            }
            for example in scenes.examples()
        )
        (local / f"{name}/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    copy(local, S3)
    return local


def copy(folder: Location, to: Location) -> None:
    for name in folder.walk():
        (folder / name).copy_to(to / name)


def stages(root: Location, config: Location, long: bool) -> dict[str, list[object]]:
    data, memory = root / "run/dataset", root / "run/memory"
    run = ["run", config, f"data.source={root}/first/first.jsonl", f"out={root}/run"]
    more: dict[str, list[object]] = {
        "IMAP": ["train", config, f"data.dataset={data}", "model.kind=imap", f"out={root}/imap"],
        "import more": ["data", "import", root / "more/more.jsonl", "--out", root / "more-dataset"],
        "grow": ["memory", "grow", memory, "--data", root / "more-dataset"],
    }
    return {
        "import, extract, XE, SCST, build, tune and evaluate": run,
        **(more if long else {}),
        "caption in bulk": ["caption", root / "first/test", "--memory", memory, "--out", root / "captions.jsonl"],
    }


def run_results(run: Location) -> dict[str, object]:
    def read(name: str) -> dict:
        return json.loads((run / name).read_bytes())

    models = [name for name in ("model-xe", "model", "../imap/model") if (run / name).exists()]
    return {
        "weights": {name: read(f"{name}/manifest.json")["fingerprint"] for name in models},
        "scores": {name: read("report.json")[name] for name in SCORES},
        "predictions": read("predictions.json"),
        "bank": read("memory/manifest.json")["counts"],
    }


def results(root: Location) -> dict[str, object]:
    rows = [json.loads(line) for line in (root / "captions.jsonl").read_bytes().splitlines()]
    return run_results(root / "run") | {"captions": {Path(row["image"]).name: row["caption"] for row in rows}}


def assert_equal(ours: dict[str, object], theirs: dict[str, object]) -> None:
    assert ours == theirs, {key: (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}


def on_one_machine(*command: object) -> None:
    done = subprocess.run(
        [Path(sys.executable).with_name("memcap"), *map(str, command)], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr


def on_the_cluster(bed: Testbed, *command: object, watch: Callable[[str], None] = lambda line: None) -> tuple[int, str]:
    """Return the job's exit status and its log, each line of which `watch` sees as it comes."""
    program = [CHECKOUT / "jobs/caption_folder.py"] if command[0] == "caption" else ["memcap", command[0]]
    job, lines = bed.submit(*program, *command[1:]), []
    for line in job.stdout or ():
        lines.append(line)
        print(f"    {line}", end="", file=sys.stderr)
        watch(line)
    return job.wait(), "".join(lines)


def refusals(bed: Testbed, local: Location, long: bool) -> None:
    """A folder of the head's own is refused before any work, and the cure is named."""
    own, config = bed.head.disk / "own", local / "config.yaml"
    commands: list[list[object]] = [["run", config, f"data.source={S3}/first/first.jsonl", f"out={own}/run"]]
    if long:
        bed.head.run("memcap", "data", "import", S3 / "first/first.jsonl", "--out", own / "dataset")
        commands += [["extract", own / "dataset", "--config", config]]
    for command in commands:
        code, log = on_the_cluster(bed, *command)
        assert code and "is not shared by the cluster" in log and "use object storage" in log, log
        assert "Ray Data" not in log and "Imported" not in log, log
    report("pipeline", "Storage that the nodes do not share is refused before any work")


def compare(bed: Testbed, local: Location, long: bool) -> None:
    """The short form leaves out IMAP and `grow`, and trains only on the cluster."""
    for name, command in stages(S3, local / "config.yaml", long).items():
        started = time.monotonic()
        code, log = on_the_cluster(bed, *command)
        assert not code and not any(noise in log for noise in ("constructor arguments", "Cannot log to MLflow")), log
        print(f"{name}: {time.monotonic() - started:.0f} s on the cluster", file=sys.stderr)
    for model in () if long else ("run/model-xe", "run/model"):
        copy(S3 / model, local / model)
    if not long:
        import_dataset(local / "first/first.jsonl", local / "run/dataset")
    for command in stages(local, local / "config.yaml", long).values():
        on_one_machine(*command)
    assert_equal(results(S3), results(local))
    report("pipeline", f"The {'weights, ' * long}scores and captions equal the single machine's")


def upload_a_run(local: Location) -> None:
    """Leave in S3 the model and bank that `compare` would, but made on one machine."""
    for command in stages(local, local / "config.yaml", long=False).values():
        on_one_machine(*command)
    for name in ("run/model", "run/memory"):
        copy(local / name, S3 / name)
    (local / "run/model").delete()  # which the nodes could read


def lose_nodes(bed: Testbed, local: Location) -> None:
    """Kill a worker node as it extracts, as it trains and as it builds, and compare the outcome with one machine's."""

    def commands(root: Location) -> list[list[object]]:
        config, out = local / "config.yaml", root / "interrupted"
        data = [f"data.dataset={out}/dataset", f"out={out}"]
        import_dataset(root / "first/first.jsonl", out / "dataset")
        return [["extract", out / "dataset", "--config", config], ["train", config, *data], ["run", config, *data]]

    moments = {
        "extraction": ("MapWorker(MapBatches(_Actor)).submit", ""),
        "training": ("RayTrainWorker", "XE epoch 1 of"),
        "building": ("MapWorker(MapBatches(_Actor)).submit", "already trained"),
    }
    for (stage, moment), command in zip(moments.items(), commands(S3), strict=True):
        killer = Killer(bed.workers, *moment)
        code, log = on_the_cluster(bed, *command, watch=killer.see)
        killer.join()
        assert not code and killer.victim and ("worker was lost" in log or "resumes after" in log), log
        report("faults", f"With a node killed during {stage}, the job finished")
        bed.replace(killer.victim)
    for command in commands(local):
        on_one_machine(*command)
    assert_equal(*(run_results(root / "interrupted") for root in (S3, local)))
    report("faults", "The weights, scores and captions equal those of one machine that lost nothing")


class Killer(threading.Thread):
    """Once the job's log has shown `mark`, kills the first node that runs a process with `title` in its name."""

    def __init__(self, nodes: Sequence[Node], title: str, mark: str) -> None:
        super().__init__(daemon=True)
        self.nodes, self.title, self.mark = nodes, title, mark
        self.victim: Node | None = None

    def see(self, line: str) -> None:
        if self.mark in line and not self.ident:
            self.start()

    def run(self) -> None:
        deadline = time.monotonic() + 120
        while not self.victim and time.monotonic() < deadline:
            time.sleep(0.1)
            self.victim = next((node for node in self.nodes if node.runs(self.title)), None)
        if self.victim:
            self.victim.kill()
