"""`memcap doctor`: this machine's checks, then those of every node in the cluster."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memcap_ray.cluster import checks
from memcap_ray.cluster.checks import Finding
from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.errors import MemcapError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset

PATIENCE_SECONDS = 120
_LEAST_FREE = 1e9

Node = dict[str, Any]


def diagnose(paths: Sequence[Where]) -> Iterator[Finding]:
    """`paths` are the folders that jobs will read or write. They need not exist yet."""
    yield checks.gpus()
    yield checks.faiss()
    yield checks.java()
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


def _software(elsewhere: bool) -> list[Finding]:
    """The driver has checked its own node, which then only shows that its workers can import memcap."""
    return [checks.gpus(), checks.faiss()] if elsewhere else []


def check_storage(where: Location, nodes: Sequence[Node]) -> Iterator[Finding]:
    """A folder of the same name is not enough: each node must read what the driver wrote, and the driver its reply."""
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
        answers = _ask(nodes, checks.reach, [(files, reply and str(reply)) for reply in replies])
        unseen = [reply is not None and not reply.exists() for reply in replies]
    finally:
        with suppress(OSError):
            probe.delete()

    mount = "mount one shared file system at this path, writable, or use object storage such as s3://, on"
    for node, answer, lost in zip(nodes, answers, unseen, strict=True):
        if answer or lost:
            problem = f"node {_name(node)} does not reach it: {answer or 'what it writes there stays with it'}"
            yield Finding(check, problem, f"{mount if where.is_local else access} every node")
    if where.is_local and any(replies) and (free := shutil.disk_usage(folder.path).free) < _LEAST_FREE:
        yield Finding(check, f"only {free / 1e6:.0f} MB is free", "make room, or choose another place")
    elif nodes and not any(answers) and not any(unseen):
        yield Finding(
            check, "every node reads and writes it" if any(replies) else "every node reads it; it is read-only"
        )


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
    ray.wait(calls, num_returns=len(calls), timeout=PATIENCE_SECONDS)
    answers = []
    for call in calls:
        try:
            answers.append(ray.get(call, timeout=1))
        except GetTimeoutError:
            ray.cancel(call, force=True)
            answers.append(f"it gave no answer in {PATIENCE_SECONDS} s")
        except RayError as error:
            answers.append(str(error).strip().splitlines()[-1])
    return answers


def _name(node: Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
