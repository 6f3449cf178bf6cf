"""What one machine needs in order to run memcap. Each check tries the real thing, and says how to mend a failure."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata

import numpy as np

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.storage import Location


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    fix: str = ""
    """Empty when all is well."""


def gpus() -> Finding:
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


def faiss() -> Finding:
    installed = [
        f"{name} {one.version}" for name in ("faiss-gpu", "faiss-cpu") for one in metadata.distributions(name=name)
    ]
    fix = "pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-cpu"
    if len({text.split()[0] for text in installed}) > 1:
        return Finding("FAISS", f"{' and '.join(installed)} are both installed, and overwrite each other's files", fix)
    try:
        from memcap_ray.memory.index import Approximate

        keys_ND = np.random.default_rng(0).standard_normal((64, 16)).astype(np.float16)
        _, rows_QK = Approximate.build(keys_ND).search(keys_ND[:4].astype(np.float32), 1)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return Finding("FAISS", f"it does not work: {error}", fix)
    if rows_QK[:, 0].tolist() != [0, 1, 2, 3]:
        return Finding("FAISS", "its search gives wrong answers", fix)
    return Finding("FAISS", f"{installed[0] if installed else 'it'} builds and searches an index")


def java() -> Finding:
    from memcap_ray.metrics.java import JavaError, ptb_tokenize

    try:
        ptb_tokenize(["A dog runs."])
    except JavaError as error:
        fix = "install a Java runtime and put it on PATH, as `apt install default-jre-headless` does"
        return Finding("Java", f"{error}; scores will lack METEOR, and will not compare with papers'", fix)
    return Finding("Java", f"{shutil.which('java')} runs the PTB tokenizer")


def reach(files: dict[str, int], reply: str | None) -> str:
    """Why this machine cannot read files of these sizes, or write `reply`. Empty when it can."""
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
