"""From image files to captions at `auto`: SmolVLM against transformers and llama.cpp, and the run's own model.

The photos are the run's validation images, and SmolVLM's bank is made of its training images. A run on the built-in
scenes has no photos, so this part then measures nothing.
"""

import base64
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import httpx
import torch
import transformers
from PIL import Image

from benchmarks.serving_load import client, free_port
from benchmarks.speed.stored import open_run
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray import Captioner
from memcap_ray.building.banks import provenance_of
from memcap_ray.core.batches import batched
from memcap_ray.data.dataset import Example
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.encoders.pretrained import load_pretrained
from memcap_ray.memory.bank.adding import add
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.entries import encode_entries
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.reader import MemoryReader
from memcap_ray.memory.records import bank_image
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.config import DECODE, DEFAULT_MODEL, PretrainedConfig
from memcap_ray.models.store import Model, default_device

Rival = Callable[[Sequence[str]], list[str]]
REFERENCE = "generate in fp32"
GENERATED_TOGETHER, BANK_IMAGES, COMPARED = 16, 8, 4


class Generate:
    """transformers alone: its own copy of the model, greedy, in batches, with one tile of each image and no bank."""

    def __init__(self, dtype: torch.dtype) -> None:
        found = load_pretrained(PretrainedConfig().name, default_device(), "fp32")
        self.processor, self.text = found.processor, found.chat(PretrainedConfig().prompt)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(found.model.name_or_path, dtype=dtype)
        self.model.to(default_device())

    def __call__(self, files: Sequence[str]) -> list[str]:
        captions = []
        for some in batched(files, GENERATED_TOGETHER):
            images = [[Image.open(file).convert("RGB")] for file in some]
            inputs = self.processor(
                text=[self.text] * len(some), images=images, do_image_splitting=False, return_tensors="pt"
            ).to(self.model.device, self.model.dtype)
            tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=DECODE["max_tokens"])
            captions += self.processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [caption.strip() for caption in captions]


@contextmanager
def llama_cpp(folder: Path) -> Iterator[Rival]:
    """Run `llama-server` from the PATH, on the same cores and with as many captions at once as `generate`."""
    port, slots = free_port(), GENERATED_TOGETHER
    command = ["llama-server", "-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--host", "127.0.0.1"]
    command += ["--port", port, "--parallel", slots, "--ctx-size", 512 * slots, "--threads", torch.get_num_threads()]

    def caption(file: str) -> str:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(Path(file).read_bytes()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": PretrainedConfig().prompt}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": DECODE["max_tokens"]}
        answer = http.post("/v1/chat/completions", json=body | {"temperature": 0, "cache_prompt": False}, timeout=None)
        return answer.raise_for_status().json()["choices"][0]["message"]["content"]

    with (
        subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        client(f"http://127.0.0.1:{port}") as http,
        ThreadPoolExecutor(slots) as pool,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield lambda files: list(pool.map(caption, files))
        finally:
            server.terminate()


def make_bank(model: Model, examples: Sequence[Example], setup: Setup) -> Bank:
    features = [model.encode([model.load_image(one.image)])[0] for one in examples]
    transform = read_captions(model, [one.captions for one in examples], features).fit(KeyRecipe())
    mixing = Mixing(k=32, weight=0.4)
    bank = Bank.create(setup.scratch / "smolvlm", provenance_of(model, transform), transform.to_bytes(), 2, mixing)
    pairs = zip(examples, features, strict=True)
    images = [bank_image(one.image, "train", one.id, one.captions, vectors) for one, vectors in pairs]
    add(bank, encode_entries(model, transform, images, features))
    return bank


def smolvlm(files: list[str], examples: Sequence[Example], setup: Setup, llama: Rival | None) -> Iterator[Row]:
    rivals: dict[str, Rival] = {REFERENCE: Generate(torch.float32)}
    if "bf16" in native_precisions(torch.device(default_device())):
        rivals["generate in bf16"] = Generate(torch.bfloat16)
    rivals |= {"llama.cpp": llama} if llama else {}
    alone = Captioner.load(DEFAULT_MODEL, precision="fp32").caption(files[:COMPARED])
    model = Model.load(DEFAULT_MODEL, None)
    ours = Captioner(model, MemoryReader.open(model, make_bank(model, examples, setup).location)).caption

    # The rivals take turns at each part of the folder, so that a slow spell of the machine falls on all.
    for parts, target in (([files[:1]] * 4, 2.5), (list(batched(files, GENERATED_TOGETHER)), 4)):
        seconds, said = defaultdict(list), defaultdict(list)
        for number, whole in enumerate(parts):
            for name, rival in {"ours": ours, **rivals}.items():
                part = whole[:COMPARED] if name == "llama.cpp" else whole  # it is slow
                if name != "llama.cpp" or number < (2 if len(part) == 1 else 1):
                    started = time.perf_counter()
                    said[name] += rival(part)
                    seconds[name].append((time.perf_counter() - started) / len(part))
        warm_up = len(parts[0]) == 1
        each = {name: statistics.mean(times[warm_up:]) for name, times in seconds.items()}
        words = {name: len(" ".join(texts).split()) / len(texts) for name, texts in said.items()}
        for name in rivals:
            # A bank changes a caption's length, and so its cost.
            detail = f"{against(each['ours'], each[name])} a photo; {words['ours']:.0f} words against {words[name]:.0f}"
            what = f"SmolVLM with a bank, {'one photo' if warm_up else f'{len(files)} photos'}: speed-up over {name}"
            yield Row(what, each[name] / each["ours"], detail, at_least=target if name == REFERENCE else 1)

    same = sum(mine == other for mine, other in zip(alone, said[REFERENCE], strict=False))
    yield Row("With no bank, in fp32: share of captions equal to generate's", same / len(alone), at_least=1)


def trained(model: Model, bank: Bank, files: list[str]) -> Iterator[Row]:
    precisions = "fp32", *native_precisions(torch.device(default_device()))
    captioners = [Captioner.load(model.source, bank.location, precision=precision) for precision in precisions]
    for captioner in captioners:
        captioner.caption(files[0])
    reference, *others = race(*(partial(one.caption, files) for one in captioners), rounds=3, warm_up=0)
    kind = model.manifest.architecture.model.kind
    for precision, seconds in zip(precisions[1:], others, strict=True):
        what = f"The run's {kind} with its bank, {len(files)} photos, {precision}: speed-up over fp32"
        yield Row(what, reference / seconds, against(seconds, reference), at_least=2.5)


def measure(setup: Setup) -> Iterator[Row]:
    model, bank, dataset = open_run(setup)
    if model.manifest.encoder.kind == "builtin":
        return
    files = [one.image for one in dataset.sample("val", setup.photos)]
    with llama_cpp(setup.gguf) if setup.gguf else nullcontext() as llama:
        yield from smolvlm(files, dataset.sample("train", BANK_IMAGES), setup, llama)
    if not model.is_pretrained:
        yield from trained(model, bank, files)
