import sys
from datetime import timedelta

import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.testing import assert_close

from memcap_ray.models.decoder import Captions
from tests.models.test_imap import CAPTIONS, make_model, make_regions, reference_traces

SHARES = [[CAPTIONS[0], [], []], [[], *CAPTIONS[1:]]]
VARIANTS = [("key_value", True), ("key_value", False), ("plain", True), ("coverage", True)]


def train(model, by_image, workers):
    """Two steps, because DDP finds out about a parameter that got no gradient only in the next one."""
    model.forward = model.loss
    forward = torch.nn.parallel.DistributedDataParallel(model) if workers > 1 else model
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        optimiser.zero_grad()
        (workers * forward(make_regions(), Captions.collate(by_image))).backward()
        optimiser.step()
    return model.state_dict()


def work(rank, folder):
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(minutes=3), world_size=2, rank=rank)
    for number, variant in enumerate(VARIANTS):
        save_file(train(make_model(*variant), SHARES[rank], 2), folder / f"{number}-{rank}.safetensors")
    distributed.destroy_process_group()


def test_two_workers_whose_rows_halt_at_different_steps_equal_one_on_the_joined_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    for number, variant in enumerate(VARIANTS):
        model = make_model(*variant)
        steps = [trace.steps for trace in reference_traces(model)]
        assert steps[0] != steps[2][: len(steps[0])]  # the longest caption of each worker
        expected = train(model, CAPTIONS, 1)
        for rank in range(2):
            assert_close(load_file(tmp_path / f"{number}-{rank}.safetensors"), dict(expected))
