"""`memcap doctor`: this machine's checks, then those of every node in the cluster.

Each check tries the real thing, and says how to mend a failure.
"""

import os
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset

TIMEOUT_SECONDS = 120
_MIN_FREE_BYTES = 1e9

Node = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    fix: str = ""
    """Empty when all is well."""


def diagnose(paths: Sequence[Where]) -> Iterator[Finding]:
    """Run every check. `paths` are the folders that jobs will read or write, which need not exist yet."""
    yield check_gpus()
    yield check_faiss()
    yield check_java()
    with ExitStack() as stack:
        try:
            stack.enter_context(cluster())
        except MemcapError as error:
            fix = "check RAY_ADDRESS and RAY_AUTH_TOKEN, and that `ray status` answers; unset RAY_ADDRESS to work alone"
            yield Finding("Ray", str(error), fix)
            return
        nodes = [node for node in ray.nodes() if node["Alive"]]
        have = ray.cluster_resources()
        counts = f"{len(nodes)} node{'s' * (len(nodes) > 1)}, {have.get('CPU', 0):g} CPUs, {have.get('GPU', 0):g} GPUs"
        yield Finding("Ray", f"{ray.__version__}: {counts}")
        here = ray.get_runtime_context().get_node_id()
        answering, elsewhere = [], [(node["NodeID"] != here,) for node in nodes]
        for node, answer in zip(nodes, _ask(nodes, _software, elsewhere), strict=True):
            if isinstance(answer, str):
                fix = "install the same memcap in the environment where `ray start` ran, and start the node again"
                yield Finding(f"Node {_name(node)}", answer, fix)
            else:
                answering.append(node)
                yield from (Finding(f"{one.check} on {_name(node)}", one.detail, one.fix) for one in answer)
        for path in paths:
            yield from check_storage(Location(path), answering)


def check_gpus() -> Finding:
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("GPU", f"torch does not load: {error}", "pip install --force-reinstall torch")

    if not torch.cuda.is_available():
        return _no_cuda(torch.version.cuda)
    names = []
    for index in range(torch.cuda.device_count()):
        try:
            ones = torch.ones(8, 8, device=f"cuda:{index}")
            (ones @ ones).sum().item()
        except RuntimeError as error:
            fix = "free it if it is busy (see nvidia-smi), or install a torch that is built for this card"
            return Finding("GPU", f"GPU {index} cannot compute: {str(error).splitlines()[0]}", fix)
        card = torch.cuda.get_device_properties(index)
        names.append(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)")
    return Finding("GPU", f"{', '.join(names)}, with CUDA {torch.version.cuda}")


def _no_cuda(built_for: str | None) -> Finding:
    if not shutil.which("nvidia-smi"):
        return Finding("GPU", "none, so memcap runs on the CPU")
    driver = "install or repair the NVIDIA driver, and restart; in a container, pass the GPUs in (--gpus all)"
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("GPU", f"nvidia-smi fails: {error}", driver)
    said = (listed.stdout + listed.stderr).strip().partition("\n")[0]
    if listed.returncode or not said.startswith("GPU"):
        return Finding("GPU", f"nvidia-smi finds no GPU: {said}", driver)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return Finding("GPU", f"CUDA_VISIBLE_DEVICES={visible} hides {said}", "unset CUDA_VISIBLE_DEVICES")
    if built_for is None:
        return Finding("GPU", f"torch is built without CUDA, so it cannot use {said}", "install a CUDA build of torch")
    fix = f"upgrade the NVIDIA driver to one for CUDA {built_for}, or install a torch built for this driver's CUDA"
    return Finding("GPU", f"torch cannot use {said}", fix)


def check_faiss() -> Finding:
    installed = [
        f"{name} {one.version}" for name in ("faiss-gpu", "faiss-cpu") for one in metadata.distributions(name=name)
    ]
    fix = "pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-cpu"
    if len({text.split()[0] for text in installed}) > 1:
        return Finding("FAISS", f"{' and '.join(installed)} are both installed, and overwrite each other's files", fix)
    try:
        from memcap_ray.memory.bank.index import IvfIndex

        keys_ND = np.random.default_rng(0).standard_normal((64, 16)).astype(np.float16)
        _, rows_QK = IvfIndex.build(keys_ND).search(keys_ND[:4].astype(np.float32), 1)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return Finding("FAISS", f"it does not work: {error}", fix)
    if rows_QK[:, 0].tolist() != [0, 1, 2, 3]:
        return Finding("FAISS", "its search gives wrong answers", fix)
    return Finding("FAISS", f"{installed[0] if installed else 'it'} builds and searches an index")


def check_java() -> Finding:
    from memcap_ray.metrics.coco import JavaError, ptb_tokenize

    try:
        ptb_tokenize(["A dog runs."])
    except JavaError as error:
        fix = "install a Java runtime and put it on PATH, as `apt install default-jre-headless` does"
        return Finding("Java", f"{error}; scores will lack METEOR, and will not compare with papers'", fix)
    return Finding("Java", f"{shutil.which('java')} runs the PTB tokenizer")


def _software(elsewhere: bool) -> list[Finding]:
    """The driver has checked its own node, which then only shows that its workers can import memcap."""
    return [check_gpus(), check_faiss()] if elsewhere else []


def check_storage(where: Location, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Check that storage is shared: each node must read a file that the driver wrote, and the driver its reply."""
    check = f"Storage {where}"
    access = "check the bucket's name, and the credentials, region and endpoint (AWS_* for S3) on"
    try:
        folder = where
        while not folder.is_folder() and folder.uri.count("/") > (0 if folder.is_local else 2):
            folder = folder.parent
        if not folder.is_folder():
            raise MemcapError(f"{folder} does not exist")
        files = _samples(where)
    except (MemcapError, OSError) as error:
        fix = "restore it, or import the dataset again from where its images are now"
        yield Finding(check, str(error), fix if where.is_local else f"{access} this machine")
        return

    probe = folder / f".memcap-doctor-{uuid.uuid4().hex[:8]}"
    try:
        (probe / "driver").write_text("memcap")
    except OSError as error:
        if not files:
            yield Finding(
                check, f"it cannot be written: {error}", "choose another place, or get permission to write there"
            )
            return
        replies: list[Location | None] = [None] * len(nodes)
    else:
        files = {str(probe / "driver"): len("memcap"), **files}
        replies = [probe / node["NodeID"] for node in nodes]
    try:
        answers = _ask(nodes, _storage_problem, [(files, reply and str(reply)) for reply in replies])
        unseen = [reply is not None and not reply.exists() for reply in replies]
    finally:
        with suppress(OSError):
            probe.delete()

    mount = "mount one shared file system at this path, writable, or use object storage such as s3://, on"
    for node, answer, lost in zip(nodes, answers, unseen, strict=True):
        if answer or lost:
            problem = f"node {_name(node)} does not reach it: {answer or 'what it writes there stays with it'}"
            yield Finding(check, problem, f"{mount if where.is_local else access} every node")
    if where.is_local and any(replies) and (free := shutil.disk_usage(folder.path).free) < _MIN_FREE_BYTES:
        yield Finding(check, f"only {free / 1e6:.0f} MB is free", "make room, or choose another place")
    elif nodes and not any(answers) and not any(unseen):
        yield Finding(
            check, "every node reads and writes it" if any(replies) else "every node reads it; it is read-only"
        )


def _storage_problem(files: dict[str, int], reply: str | None) -> str:
    """Return why this node cannot read files of these sizes or write `reply`, or "" if it can."""
    try:
        for name, size in files.items():
            with Location(name).open() as file:
                file.read(1)
                if file.size() != size:
                    return f"its {name} is another file"
        if reply:
            Location(reply).write_text("")
    except (MemcapError, OSError) as error:
        return str(error)
    return ""


def _samples(where: Location) -> dict[str, int]:
    """The sizes of some files that a job would read there: for a dataset, one of its images too."""
    if where.exists() and not where.is_folder():
        return {str(where): where.size()}
    files = [file for file in where.children()[:20] if not file.is_folder()][:1]
    if (where / MANIFEST).exists() and any(name.startswith("examples-") for name in where.names()):
        files += [Location(image) for image in [next(Dataset(where).examples()).image] if image]
    if missing := [file for file in files if not file.exists()]:
        raise MemcapError(f"{missing[0]} does not exist")
    return {str(file): file.size() for file in files}


def _ask(nodes: Sequence[Node], function: Callable[..., Any], arguments: Sequence[tuple]) -> list[Any]:
    """Each node's answer or, as text, why it gave none. The tasks reserve nothing, so a busy cluster answers too."""
    task = ray.remote(num_cpus=0, max_retries=0)(function)
    # Otherwise Ray hides the GPUs from a task that reserves none.
    visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    calls = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), runtime_env=visible
        ).remote(*given)
        for node, given in zip(nodes, arguments, strict=True)
    ]
    ray.wait(calls, num_returns=len(calls), timeout=TIMEOUT_SECONDS)
    answers = []
    for call in calls:
        try:
            answers.append(ray.get(call, timeout=1))
        except GetTimeoutError:
            ray.cancel(call, force=True)
            answers.append(f"it gave no answer in {TIMEOUT_SECONDS} s")
        except RayError as error:
            answers.append(str(error).strip().splitlines()[-1])
    return answers


def _name(node: Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
