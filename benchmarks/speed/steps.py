"""One XE step, forward and backward, against the same model as research code writes it. On a GPU both use bf16."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.made import make
from benchmarks.speed.references import imap_loss, lstm_loss
from benchmarks.speed.timing import Row, Setup, against, race
from memcap_ray.encoders.precision import native_precisions
from memcap_ray.training.state import Workers

Loss = Callable[[], torch.Tensor]


def matmul_peak(device: str) -> float:
    side, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    square = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / race(lambda: square @ square)[0]


def saved_bytes(loss: Loss, device: str) -> int:
    """What the forward pass keeps for the backward one, weights included."""
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), Workers(device).autocast():
        loss()
    return sum(sizes.values())


def compare(name: str, reference: Callable[..., torch.Tensor], device: str, images: int | None = None) -> Iterator[Row]:
    decoder, _, regions, captions = make(name, device, images)
    losses = partial(decoder.eval().loss, regions, captions), partial(reference, decoder, regions, captions)
    with torch.no_grad():
        torch.testing.assert_close(*(loss() for loss in losses), rtol=1e-3, atol=0)
    decoder.train()

    def step(loss: Loss, cpu_bf16: bool = False) -> None:
        decoder.zero_grad()
        with Workers(device).autocast(suits_cpu_bf16=cpu_bf16):
            value = loss()
        value.backward()

    rounds = 3 if name == "imap_stanford" and device == "cpu" else 15  # a round of that takes half a minute
    ours, theirs = race(*(partial(step, loss) for loss in losses), rounds=rounds, warm_up=1 if device == "cpu" else 6)
    what = f"XE step, {name}, {len(regions)} images"
    yield Row(f"{what}: speed-up", theirs / ours, against(ours, theirs))
    if reference is imap_loss:
        kept = [saved_bytes(loss, device) / 1e6 for loss in losses]
        yield Row(
            f"{what}: memory / the reference's",
            kept[0] / kept[1],
            "{:,.0f} MB against {:,.0f}".format(*kept),
        )
    else:
        if device == "cpu" and "bf16" in native_precisions(torch.device(device)):
            quick, exact = race(partial(step, losses[0], True), partial(step, losses[0]), rounds=rounds)
            yield Row(f"{what}: speed-up of bf16 over fp32", exact / quick, against(quick, exact))
        with FlopCounterMode(display=False) as counter:
            step(losses[0])
        peak = matmul_peak(device)
        yield Row(
            f"{what}: share of the matmul peak",
            counter.get_total_flops() / ours / peak,
            f"of {peak / 1e9:,.0f} GFLOP/s",
        )


def measure(setup: Setup) -> Iterator[Row]:
    on_cpu = setup.device == "cpu"
    yield from compare("flickr8k" if on_cpu else "coco", lstm_loss, setup.device)
    yield from compare("imap_small", imap_loss, setup.device)
    yield from compare("imap_stanford", imap_loss, setup.device, 4 if on_cpu else None)
