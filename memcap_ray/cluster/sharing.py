"""Checking that every node of a cluster reaches a job's storage, by trying it from each."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memcap_ray.cluster.address import shared_address
from memcap_ray.cluster.runtime import cluster
from memcap_ray.core.errors import InputError, MemcapError, StorageError
from memcap_ray.core.manifest import MANIFEST
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset
from memcap_ray.models.config import is_pretrained

TIMEOUT_SECONDS = 120
_MIN_FREE_BYTES = 1e9
_ANY_SIZE = -1
"""For a folder, and for a manifest, which an edit may replace at any time."""
_MOUNT = "use object storage such as s3://, or mount one shared file system at this path, writable, on"
_ACCESS = "check the bucket's name, and the credentials, region and endpoint (AWS_* for S3) on"

Node = dict[str, Any]

_reached: set[tuple[str, Location, bool]] = set()
"""Each node and place that `require_shared` has checked, and whether the check was for writing."""


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    fix: str = ""
    """Empty when all is well."""


def other_nodes() -> list[Node]:
    here = ray.get_runtime_context().get_node_id()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]


def require_shared(*places: Where | None, writes: bool = False) -> None:
    """Refuse a job, before it does any work, unless every node can read these files and folders, or write there.

    An empty place, and a model that is given by name, are passed over.
    """
    if not (shared_address() or ray.is_initialized()):
        return  # a private cluster is this machine
    with cluster():
        for where in (Location(place) for place in places if place and not is_pretrained(place)):
            nodes = [node for node in other_nodes() if (node["NodeID"], where, writes) not in _reached]
            if not nodes or not (writes or where.exists()):  # the job itself reports a missing input
                continue
            files, probe = ({}, _probe(where)) if writes else (_samples(where, with_image=False), None)
            problems = list(_try_nodes(where, nodes, files, probe))
            live = {node_name(node) for node in other_nodes()}  # one may have been lost since it was listed
            if problem := next((finding for name, finding in problems if name in live), None):
                raise InputError(f"{where} is not shared by the cluster: {problem.detail}. To cure it, {problem.fix}")
            _reached.update((node["NodeID"], where, writes) for node in nodes)


def check_storage(where: Location, nodes: Sequence[Node]) -> Iterator[Finding]:
    """Report whether the nodes share this storage, and may write to it."""
    check = f"Storage {where}"
    try:
        files = _samples(where, with_image=True)
        try:
            probe = _probe(where)
        except OSError as error:
            if not files:
                fix = "choose another place, or get permission to write there"
                yield Finding(check, f"it cannot be written: {error}", fix)
                return
            probe = None
    except (MemcapError, OSError) as error:
        fix = "restore it, or import the dataset again from where its images are now"
        yield Finding(check, str(error), fix if where.is_local else f"{_ACCESS} this machine")
        return
    problems = [finding for _, finding in _try_nodes(where, nodes, files, probe)]
    yield from problems
    if probe and where.is_local and (free := shutil.disk_usage(probe.parent.path).free) < _MIN_FREE_BYTES:
        yield Finding(check, f"only {free / 1e6:.0f} MB is free", "make room, or choose another place")
    elif nodes and not problems:
        yield Finding(check, "every node reads and writes it" if probe else "every node reads it; it is read-only")


def _probe(where: Location) -> Location:
    """Write a hidden folder with one file: at `where` or, on a disk, in the nearest folder above it that exists."""
    folder = where
    while folder.is_local and not folder.is_folder():
        folder = folder.parent
    if not folder.is_local and not (bucket := Location("/".join(folder.uri.split("/")[:3]))).is_folder():
        raise InputError(f"{bucket} does not exist")
    probe = folder / f".memcap-probe-{uuid.uuid4().hex[:8]}"
    (probe / "driver").write_text("memcap")
    return probe


def _try_nodes(
    where: Location, nodes: Sequence[Node], files: dict[str, int], probe: Location | None
) -> Iterator[tuple[str, Finding]]:
    """Have each node read the files and the probe, and write a reply for the driver. Yield the nodes that fail."""
    replies = [probe and probe / node["NodeID"] for node in nodes]
    files = {str(probe / "driver"): len("memcap"), **files} if probe else files
    try:
        answers = ask_nodes(nodes, _storage_problem, [(files, reply and str(reply)) for reply in replies])
        unseen = [reply is not None and not reply.exists() for reply in replies]
    finally:
        with suppress(OSError, StorageError):
            if probe:
                probe.delete()
    fix = f"{_MOUNT if where.is_local else _ACCESS} every node"
    for node, answer, lost in zip(nodes, answers, unseen, strict=True):
        if answer or lost:
            cause = answer.replace(f"{probe}/driver does not exist", "it does not see what the driver wrote there")
            problem = f"node {node_name(node)} does not reach it: {cause or 'what it writes there stays with it'}"
            yield node_name(node), Finding(f"Storage {where}", problem, fix)


def _storage_problem(files: dict[str, int], reply: str | None) -> str:
    """Return why this node cannot read files of these sizes or write `reply`, or "" if it can."""
    try:
        for name, size in files.items():
            if size == _ANY_SIZE and Location(name).is_folder():
                continue
            with Location(name).open() as file:
                if size not in (_ANY_SIZE, file.size()):
                    return f"its {name} is another file"
        if reply:
            Location(reply).write_text("")
    except (MemcapError, OSError) as error:
        return str(error)
    return ""


def _samples(where: Location, with_image: bool) -> dict[str, int]:
    """Return the sizes of some files that a job would read there. For a dataset, `with_image` adds one image."""
    if where.exists() and not where.is_folder():
        return {str(where): where.size()}
    files = [file for file in where.children()[:20] if not file.is_folder()][:1]
    if with_image and _is_dataset(where) and (image := next(Dataset(where).examples()).image):
        files.append(Location(image))
    if missing := [file for file in files if not file.exists()]:
        raise MemcapError(f"{missing[0]} does not exist")
    sizes = {str(file): _ANY_SIZE if file.name == MANIFEST else file.size() for file in files}
    return sizes or ({str(where): _ANY_SIZE} if where.exists() and not with_image else {})


def _is_dataset(folder: Location) -> bool:
    return (folder / MANIFEST).exists() and any(name.startswith("examples-") for name in folder.names())


def ask_nodes(
    nodes: Sequence[Node], function: Callable[..., Any], arguments: Sequence[tuple], see_gpus: bool = False
) -> list[Any]:
    """Return each node's answer or, as text, why it gave none. The tasks reserve nothing, so a busy node answers."""
    task = ray.remote(num_cpus=0, max_retries=0)(function)
    visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}} if see_gpus else None
    calls = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), runtime_env=visible
        ).remote(*node_arguments)
        for node, node_arguments in zip(nodes, arguments, strict=True)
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


def node_name(node: Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
