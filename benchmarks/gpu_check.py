"""Run every CUDA path against its result on the CPU, and time both: `make gpu-check`.

Nothing is downloaded: the models have their real sizes and random weights. A check that needs a library which is not
installed is skipped by name. It exits with 1 if a check fails, or if there is no GPU.

Shapes: N keys, Q queries, K neighbours, D key width.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from benchmarks.speed.made import make
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.decoding.search import beam_search, sample
from memcap_ray.encoders.config import EncoderConfig, load_encoder
from memcap_ray.memory.keys import KeyTransform
from memcap_ray.memory.mixing import MemoryDecoder, Mix
from memcap_ray.memory.retrieval.device import DeviceIndex
from memcap_ray.memory.retrieval.retrievers import DevicePart, DeviceRetriever
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.models.config import PretrainedConfig
from memcap_ray.models.decoder import Captions
from memcap_ray.models.store import Model
from memcap_ray.training.state import Workers

SENTENCE = DecodeConfig(max_tokens=12)
Work = Callable[[], Any]


class Setup(NamedTuple):
    device: str
    folder: Path
    small: bool

    def size(self, full: int, small: int) -> int:
        return small if self.small else full


class Check(NamedTuple):
    name: str
    prepare: Callable[[Setup, bool], Work]
    """Takes whether to prepare the GPU's path or the CPU's, and returns the work that is timed."""
    agreement: Callable[[Any, Any], float]
    at_least: float
    warm_up: bool = True


def cosine(ours: Any, theirs: Any) -> float:
    return float(
        torch.cosine_similarity(*(torch.as_tensor(values).cpu().double().flatten() for values in (ours, theirs)), 0)
    )


def share_equal(ours: list[Any], theirs: list[Any]) -> float:
    return float(np.mean([mine == other for mine, other in zip(ours, theirs, strict=True)]))


def recall(ours_QK: np.ndarray, theirs_QK: np.ndarray) -> float:
    """The share of our neighbours that are no farther than the other search's last."""
    return float((ours_QK <= theirs_QK[:, -1:] * 1.001).mean())


def device_of(setup: Setup, on_gpu: bool) -> str:
    return setup.device if on_gpu else "cpu"


def photos(count: int) -> list[Image.Image]:
    pixels = np.random.default_rng(0).integers(256, size=(count, 12, 16, 3), dtype=np.uint8)
    return [Image.fromarray(frame).resize((512, 384), Image.Resampling.BICUBIC) for frame in pixels]


@cache
def checkpoint(setup: Setup, kind: str) -> str:
    """Save a model of this kind, and return its folder."""
    import transformers as hf

    from tests import tiny_hub

    folder, layers = setup.folder / kind, {"num_hidden_layers": setup.size(12, 1)}
    torch.manual_seed(0)
    if kind in ("captioner", "tiny_siglip"):
        return str(getattr(tiny_hub, kind.removeprefix("tiny_"))(folder))
    if kind == "detr":
        stem = hf.ResNetConfig(out_features=["stage4"], **{"depths": [1] * 4} if setup.small else {})
        parts = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=stem, num_queries=20)), hf.DetrImageProcessor()
    elif kind == "siglip":
        config = hf.SiglipConfig(vision_config=layers, text_config={"num_hidden_layers": 1, "vocab_size": 8})
        parts = hf.SiglipModel(config), hf.SiglipImageProcessor()
    else:
        config = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, **layers)
        parts = hf.Dinov2Model(config), hf.BitImageProcessor()
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def encoding(kind: str, setup: Setup, on_gpu: bool) -> Work:
    backbone = checkpoint(setup, "dinov2" if kind == "detr" else kind)
    detects = {"kind": "detector", "detector": checkpoint(setup, kind)} if kind == "detr" else {}
    precision = "auto" if on_gpu else "fp32"
    encoder = load_encoder(EncoderConfig(backbone=backbone, **detects), device_of(setup, on_gpu), precision)
    images = photos(setup.size(32, 1))
    # A detector's boxes may come in another order, so its regions are summed.
    return lambda: np.stack(
        [[image.image_G, image.vectors_MD.astype(float).sum(0)] for image in encoder.encode(images)]
    )


def text_tower(setup: Setup, on_gpu: bool) -> Work:
    from memcap_ray.encoders.text import TextTower

    tower = TextTower(checkpoint(setup, "tiny_siglip"), device_of(setup, on_gpu), "auto" if on_gpu else "fp32")
    return partial(tower, ["a red ring", "the small square at the top"] * 32)


def pretrained(setup: Setup, on_gpu: bool) -> Work:
    config, encoder = (
        PretrainedConfig(name=checkpoint(setup, "captioner")),
        EncoderConfig(backbone=checkpoint(setup, "tiny_siglip")),
    )
    model, images = Model.pretrained(config, encoder, {}, device_of(setup, on_gpu), "fp32"), photos(8)
    return lambda: [
        hypothesis.tokens for hypothesis in beam_search(model.decoder, model.regions(model.encode(images)), SENTENCE)
    ]


def training(name: str, stage: str, setup: Setup, on_gpu: bool) -> Work:
    """One step's gradients, in the precision that training takes there. SCST's are of sampled captions."""
    device, images = device_of(setup, on_gpu), setup.size(32, 2)
    decoder, _, regions, captions = make(name, device, images)
    decoder.eval()  # dropout draws differently on each device
    if stage == "scst":  # and so does sampling, so the gradients are of the CPU's samples
        original, _, on_cpu, _ = make(name, "cpu", images)
        drawn = sample(original.eval(), on_cpu, SENTENCE.model_copy(update={"seed": 0}), per_image=1)
        captions = Captions.collate([[hypothesis.tokens] for hypothesis in drawn], device)

    def step() -> torch.Tensor:
        decoder.zero_grad()
        with Workers(device).autocast():
            if stage == "scst":
                assert len(sample(decoder, regions, SENTENCE, per_image=5)) == 5 * images
            loss = decoder.loss(regions, captions)
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in decoder.parameters() if parameter.grad is not None])

    return step


def decoding(name: str, remembers: bool, setup: Setup, on_gpu: bool) -> Work:
    device = torch.device(device_of(setup, on_gpu))
    decoder, vocabulary, regions, _ = make(name, str(device), setup.size(32, 2))
    decoder = decoder.eval()
    if remembers:
        count, width = setup.size(20_000, 500), decoder.context_width
        keys = DeviceIndex(clustered(count, width) / np.float16(8), device)
        tokens_N = np.random.default_rng(0).integers(4, len(vocabulary), count)
        retriever = DeviceRetriever([DevicePart(keys, tokens_N, np.ones(count, bool), 0)], device)
        transform = KeyTransform(KeyRecipe(), np.zeros(width, np.float32), None, width, width)
        search = retriever.open(regions.image_BG, len(vocabulary))
        decoder = MemoryDecoder(decoder, search, transform, Mix(k=16, temperature=0.3, weight=0.3))
    return lambda: [hypothesis.tokens for hypothesis in beam_search(decoder, regions, SENTENCE)]


def clustered(count: int, width: int, seed: int = 1) -> np.ndarray:
    """Points of 24 dimensions that lie in a wider space, as real keys do."""
    spread = np.random.default_rng(0).standard_normal((24, width), np.float32) / 5
    centres = np.random.default_rng(0).standard_normal((200, 24), np.float32)
    random = np.random.default_rng(seed)
    points = centres[random.integers(200, size=count)] + 0.5 * random.standard_normal((count, 24), np.float32)
    return (points @ spread).astype(np.float16)


def searching(kind: str, setup: Setup, on_gpu: bool) -> Work:
    """Search keys of which a tenth are removed. The CPU's result is that of exact search, with torch alone."""
    keys_ND, queries_QD = clustered(setup.size(500_000, 3000), 512), clustered(96, 512, 2).astype(np.float32)
    live_N = np.arange(len(keys_ND)) % 10 > 0
    if not on_gpu:
        live_ND, queries = torch.tensor(keys_ND[live_N]).float(), torch.tensor(queries_QD)
        return lambda: torch.cdist(queries, live_ND).topk(16, largest=False)[0].square().numpy()
    if kind == "faiss":
        from memcap_ray.memory.bank.gpu_index import GpuIvfIndex, faiss_has_gpu
        from memcap_ray.memory.bank.index import IvfIndex

        if setup.device != "cpu" and not faiss_has_gpu():
            raise ModuleNotFoundError(name="faiss-gpu")
        index: Any = GpuIvfIndex(IvfIndex.build(keys_ND))
    else:
        index = DeviceIndex(keys_ND, torch.device(setup.device))
    live = index.selector(live_N)
    return lambda: np.sort(index.search(queries_QD, 16, live)[0])[:, :16]


def from_examples(setup: Setup, on_gpu: bool) -> Work:
    """Caption files with what `run auto` makes of a few examples: the path that most users take."""
    import pyarrow as pa

    from memcap_ray import Captioner
    from memcap_ray.data.scenes import ScenesConfig, generate_scenes

    scenes = generate_scenes(ScenesConfig(train=40, val=2, test=24, max_objects=1), setup.folder / "scenes", "scenes")
    rows = [{"image": example.image, "caption": example.captions[0]} for example in scenes.examples("train")]
    out, settings = setup.folder / "auto", {"method": "ngram", "encoder.backbone": checkpoint(setup, "tiny_siglip")}
    if on_gpu:
        Captioner.from_examples(pa.Table.from_pylist(rows), out=out, settings=settings, precision="fp32")
    captioner = Captioner.load(memory=out / "memory", device=device_of(setup, on_gpu), precision="fp32")
    return partial(captioner.caption, [example.image for example in scenes.examples("test")])


def on_ray(setup: Setup, on_gpu: bool) -> Work:
    """Run every stage with Ray's workers on the GPUs, and serve the result with its shards there.

    Training draws other numbers on a GPU, so the CPU's result is that model's captions, made again in this process.
    """
    import httpx

    from memcap_ray import Captioner
    from memcap_ray.cluster.ray_runtime import RayRuntime
    from memcap_ray.cluster.runtime import cluster
    from memcap_ray.core.config import load_config
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.pipeline.run import run
    from memcap_ray.recipe import RunConfig
    from memcap_ray.serving.config import ServeConfig
    from memcap_ray.serving.launch import serving

    out = setup.folder / "run"
    model, bank = str(out / "model"), str(out / "memory")

    def files() -> list[Path]:
        return [Path(example.image) for example in Dataset(out / "dataset").sample("test", 24)]

    def train_and_serve() -> list[str]:
        settings = [f"out={out}", "train.epochs=4", "scst.epochs=1", "evaluate.meteor=false"]
        with cluster():
            run(load_config(RunConfig, "scenes", settings), RayRuntime())
            config = ServeConfig(model=model, memory=bank, shard_gpus=0.25 * (setup.device != "cpu"))
            with serving(config, "127.0.0.1", 8765) as url, httpx.Client(timeout=120, trust_env=False) as http:
                return [http.post(f"{url}/v1/caption", content=file.read_bytes()).json()["caption"] for file in files()]

    return train_and_serve if on_gpu else lambda: list(map(Captioner.load(model, bank, device="cpu").caption, files()))


def checks() -> Iterator[Check]:
    for kind in ("dinov2", "siglip", "detr"):
        yield Check(f"encoder, {kind}", partial(encoding, kind), cosine, 0.99)
    yield Check("encoder, SigLIP's text tower", text_tower, cosine, 0.99)
    for name, title in (("flickr8k", "LSTM"), ("imap_small", "IMAP")):
        for stage in ("xe", "scst"):
            yield Check(f"training, {title}, {stage.upper()}", partial(training, name, stage), cosine, 0.97)
        for remembers in (False, True):
            yield Check(
                f"decoding, {title}{', memory' * remembers}", partial(decoding, name, remembers), share_equal, 0.8
            )
    yield Check("decoding, pretrained", pretrained, share_equal, 0.8)
    yield Check("search, torch", partial(searching, "torch"), recall, 0.99)
    yield Check("search, FAISS", partial(searching, "faiss"), recall, 0.9)
    yield Check("a bank from examples, by the n-gram method", from_examples, share_equal, 0.8)
    yield Check("Ray, every stage and serving", on_ray, share_equal, 0.9, warm_up=False)


def timed(work: Work, warm_up: bool) -> tuple[Any, float]:
    if warm_up:
        work()
    started, result = time.perf_counter(), work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def run_check(check: Check, setup: Setup) -> bool:
    """Print the check's row, and return whether it passed or was skipped."""
    try:
        ours, seconds = timed(check.prepare(setup, True), check.warm_up)
        theirs, cpu_seconds = timed(check.prepare(setup, False), False)
    except ModuleNotFoundError as error:
        print(f"| {check.name} | skipped: {error.name} is not installed | | | |", flush=True)
        return True
    except Exception:  # the other checks still run, since time on a GPU is short
        print(f"| {check.name} | FAILED | | | |\n{traceback.format_exc()}", flush=True)
        return False
    agreement = check.agreement(ours, theirs)
    verdict = "ok" if agreement >= check.at_least else "FAILED"
    row = f"{verdict} | {agreement:.3f}, of at least {check.at_least} | {seconds:.3f} | {cpu_seconds:.3f}"
    print(f"| {check.name} | {row} |", flush=True)
    return verdict == "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="run the checks whose names start so, such as search")
    parser.add_argument("--device", default="cuda", help="cpu tries the checks themselves, on small inputs")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU: `memcap doctor` says why")
    where = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"| On {where} | Result | Agreement with the CPU | Seconds | On the CPU |\n|---|---|---|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        setup = Setup(options.device, Path(folder), options.device == "cpu")
        passed = [run_check(check, setup) for check in checks() if check.name.startswith(tuple(options.only) or "")]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
