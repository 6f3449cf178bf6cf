"""SmolVLM from image files to captions at `auto`, against transformers and llama.cpp.

The photos are the shop's validation images. There is no bank, since one would shorten the captions, and so their cost.
"""

import base64
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import torch
import transformers
from PIL import Image

from benchmarks.serving.load import client, free_port
from benchmarks.speed.examples import photos
from benchmarks.speed.timing import Row, Setup, against
from memcap_ray import Captioner
from memcap_ray.core.batches import batched
from memcap_ray.core.devices import choose_device
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.encoders.pretrained import load_pretrained
from memcap_ray.models.config import DECODE, DEFAULT_MODEL, PretrainedConfig

Rival = Callable[[Sequence[str]], list[str]]
REFERENCE = "generate in fp32"
GENERATED_TOGETHER, COMPARED = 16, 4


class Generate:
    """transformers alone: its own copy of the model, greedy, in batches, with one tile of each image and no bank."""

    def __init__(self, dtype: torch.dtype) -> None:
        pretrained = load_pretrained(PretrainedConfig().name, choose_device(), "fp32")
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PretrainedConfig().prompt}]}
        self.processor, self.text = (
            pretrained.processor,
            pretrained.processor.apply_chat_template([turn], add_generation_prompt=True),
        )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(pretrained.folder, dtype=dtype)
        self.model.to(choose_device())

    def __call__(self, files: Sequence[str]) -> list[str]:
        captions = []
        for batch in batched(files, GENERATED_TOGETHER):
            images = [[Image.open(file).convert("RGB")] for file in batch]
            inputs = self.processor(
                text=[self.text] * len(batch), images=images, do_image_splitting=False, return_tensors="pt"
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


def smolvlm(files: list[str], llama: Rival | None) -> Iterator[Row]:
    rivals: dict[str, Rival] = {REFERENCE: Generate(torch.float32)}
    if "bf16" in native_precisions(torch.device(choose_device())):
        rivals["generate in bf16"] = Generate(torch.bfloat16)
    rivals |= {"llama.cpp": llama} if llama else {}
    alone = Captioner.load(DEFAULT_MODEL, precision="fp32").caption(files[:COMPARED])
    ours = Captioner.load(DEFAULT_MODEL).caption

    # The rivals take turns at each part of the folder, so that a slow spell of the machine falls on all.
    for parts in ([files[:1]] * 4, list(batched(files, GENERATED_TOGETHER))):
        seconds, said = defaultdict(list), defaultdict(list)
        for number, whole in enumerate(parts):
            for name, rival in {"ours": ours, **rivals}.items():
                part = whole[:COMPARED] if name == "llama.cpp" else whole  # it is slow
                if name != "llama.cpp" or number < (2 if len(part) == 1 else 1):
                    started = time.perf_counter()
                    said[name] += rival(part)
                    seconds[name].append((time.perf_counter() - started) / len(part))
        warm_up = len(parts[0]) == 1
        per_photo = {name: statistics.mean(times[warm_up:]) for name, times in seconds.items()}
        words = {name: len(" ".join(texts).split()) / len(texts) for name, texts in said.items()}
        for name in rivals:
            times = against(per_photo["ours"], per_photo[name])
            detail = f"{times} a photo; {words['ours']:.0f} words against {words[name]:.0f}"
            what = f"SmolVLM, {'one photo' if warm_up else f'{len(files)} photos'}: speed-up over {name}"
            yield Row(what, per_photo[name] / per_photo["ours"], detail)

    same = sum(mine == other for mine, other in zip(alone, said[REFERENCE], strict=False))
    yield Row("In fp32: share of captions equal to generate's", same / len(alone))


def measure(setup: Setup) -> Iterator[Row]:
    files = [photo.file for photo in photos(setup, "products", "val")[: setup.photos]]
    with llama_cpp(setup.gguf) if setup.gguf else nullcontext() as llama:
        yield from smolvlm(files, llama)
