"""The speed benchmarks' rivals are fair, and the torch-only parts run where Ray and FAISS are not installed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.speed.references import imap_loss, lstm_loss
from memcap_ray.models.decoder import Captions
from memcap_ray.text.lexicon import BREAK, END
from tests.test_device import make


@pytest.mark.parametrize(("kind", "reference"), [("lstm", lstm_loss), ("imap", imap_loss)])
def test_a_rival_has_the_models_loss_and_gradients(kind, reference):
    decoder, regions = make(kind, "cpu")
    captions = Captions.collate([[[4, 5, BREAK, 6, END]], [[7, END], [8, 9, END]], [[10, END]], [[11, END]]])
    losses = decoder.loss(regions, captions), reference(decoder, regions, captions)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(decoder.parameters())) for loss in losses))


def test_the_parts_for_a_gpu_import_neither_ray_nor_faiss():
    script = (
        "import sys; sys.modules.update(ray=None, faiss=None, mlflow=None);"
        "from benchmarks.speed import __main__, device, steps; steps.make('imap_small', 'cpu', 1)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=False).returncode == 0
