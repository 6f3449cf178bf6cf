"""`memcap doctor`: this machine's checks, then those of every node in the cluster.

Each check tries the real thing, and says how to mend a failure.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib import metadata

import numpy as np
import ray

from memcap_ray.cluster.runtime import cluster
from memcap_ray.cluster.sharing import Finding, ask_nodes, check_storage, node_name
from memcap_ray.core.cache import CACHE_VARIABLE, cache_folder
from memcap_ray.core.cpu import cpu_name
from memcap_ray.core.devices import try_kernels
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import counted
from memcap_ray.core.storage import Location, Where
from memcap_ray.encoders.runtimes.choice import available_runners


def diagnose(paths: Sequence[Where]) -> Iterator[Finding]:
    """Run every check. `paths` are the folders that jobs will read or write, which need not exist yet."""
    yield check_gpus()
    yield check_cpu()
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
        resources = ray.cluster_resources()
        counts = f"{counted(len(nodes), 'node')}, {resources.get('CPU', 0):g} CPUs, {resources.get('GPU', 0):g} GPUs"
        yield Finding("Ray", f"{ray.__version__}: {counts}")
        here = ray.get_runtime_context().get_node_id()
        answering, elsewhere = [], [(node["NodeID"] != here,) for node in nodes]
        for node, answer in zip(nodes, ask_nodes(nodes, _software, elsewhere, see_gpus=True), strict=True):
            if isinstance(answer, str):
                fix = "install the same memcap in the environment where `ray start` ran, and start the node again"
                yield Finding(f"Node {node_name(node)}", answer, fix)
            else:
                answering.append(node)
                yield from (
                    Finding(f"{finding.check} on {node_name(node)}", finding.detail, finding.fix) for finding in answer
                )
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
            try_kernels(f"cuda:{index}")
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
    first_line = (listed.stdout + listed.stderr).strip().partition("\n")[0]
    if listed.returncode or not first_line.startswith("GPU"):
        return Finding("GPU", f"nvidia-smi finds no GPU: {first_line}", driver)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return Finding("GPU", f"CUDA_VISIBLE_DEVICES={visible} hides {first_line}", "unset CUDA_VISIBLE_DEVICES")
    if built_for is None:
        return Finding(
            "GPU", f"torch is built without CUDA, so it cannot use {first_line}", "install a CUDA build of torch"
        )
    fix = f"upgrade the NVIDIA driver to one for CUDA {built_for}, or install a torch built for this driver's CUDA"
    return Finding("GPU", f"torch cannot use {first_line}", fix)


def check_cpu() -> Finding:
    """Check what the towers need to run quickly on this CPU: a runtime, and a cache for their converted form."""
    runners, folder = available_runners(), cache_folder()
    if not runners:
        return Finding("CPU", "ONNX Runtime is missing, so encoders run slowly", "pip install onnxruntime onnxscript")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"cannot write to {folder} ({error.strerror}), so encoders run slowly"
        return Finding("CPU", problem, f"set {CACHE_VARIABLE} to a folder that can be written")
    choices = ", ".join(f"{runner.runtime} in {runner.precision}" for runner in runners)
    return Finding("CPU", f"{cpu_name()}, where encoders take the quickest of: {choices}")


def check_faiss() -> Finding:
    installed = [
        f"{name} {package.version}"
        for name in ("faiss-gpu", "faiss-cpu")
        for package in metadata.distributions(name=name)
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
    """Check another node's software. The driver's node has been checked, and only shows here that it can answer."""
    return [check_gpus(), check_cpu(), check_faiss()] if elsewhere else []
