"""The benchmarks' rivals are fair, and the torch-only parts run where Ray and FAISS are not installed."""

import subprocess
import sys
from itertools import compress
from pathlib import Path

import pytest
import torch

from benchmarks import figures
from benchmarks.paragraphs import findings
from benchmarks.paragraphs.phrases import common_phrases
from benchmarks.speed.references import imap_loss, lstm_loss
from benchmarks.truth import lora
from memcap_ray.encoders.pretrained import load_pretrained
from memcap_ray.memory.keys import teacher_batches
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


def test_the_gpu_check_runs_on_a_cpu_and_skips_by_name_what_is_not_installed():
    script = "import sys; sys.modules.update(ray=None, mlflow=None); from benchmarks.gpu_check import main; main()"
    command = [sys.executable, "-c", script, "--device", "cpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    results = [line.split(" | ")[1] for line in done.stdout.splitlines()[2:] if line.startswith("|")]
    skipped = [f"skipped: {library} is not installed" for library in ("mlflow", "ray")]
    assert done.returncode == 0 and results == ["ok"] * 15 + skipped, done.stdout + done.stderr


def test_loras_packed_loss_is_the_mean_over_each_caption_read_alone(pretrained_model, files):
    model, captions = pretrained_model, [["a red circle", "There is a ring."], ["blue"]]
    features = model.encode([model.load_image(file) for file in files[:2]])
    whole = load_pretrained(model.manifest.architecture.model.pretrained.name, "cpu", "fp32").model
    packed = lora.loss(model, whole.get_decoder(), whole.get_output_embeddings(), captions, features)
    tokens = [piece.token for texts in captions for text in texts for piece in model.vocabulary.pieces(text)]
    log_probs_NV = torch.cat([model.decoder.log_probs(*batch) for batch in teacher_batches(model, captions, features)])
    torch.testing.assert_close(packed, -log_probs_NV[range(len(tokens)), tokens].mean(), atol=1e-3, rtol=0)


def test_the_tables_that_a_benchmark_prints_take_their_places_in_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "FILE", tmp_path / "figures.json")
    figures.FILE.write_text("{}")
    page = (
        "Text.\n<!-- speed folder, table 2 -->\n| stale |\n<!-- end -->\n<!-- speed folder, table 1 -->\n<!-- end -->"
    )
    figures.record("speed folder", "| a |\n| 1 |\nA remark.\n| b |\n| 2 |\n", {"command": "the command"})
    filled = figures.with_figures(page, figures.recorded())
    lines = [line for line in filled.splitlines() if line and not line.startswith(("<!--", "```"))]
    assert lines == ["Text.", "| b |", "| 2 |", "the command", "| a |", "| 1 |"]
    assert figures.with_figures(filled, figures.recorded()) == filled


@pytest.mark.parametrize(
    ("report", "named"),
    [
        ("No focal opacity, effusion or pneumothorax. Mild cardiomegaly.", {"cardiomegaly"}),
        ("No pneumothorax, but a small effusion. The heart is not enlarged.", {"effusion"}),
        ("Basilar opacities with no effusion. Scarring is not seen.", {"opacity"}),
    ],
)
def test_a_negated_finding_is_not_counted(report, named):
    assert set(compress(findings.FINDINGS, findings.asserted([report])[0])) == named


def test_common_phrases_are_runs_of_content_words_that_several_images_have():
    rooms = ["The red sofa and the lamp."] * 3 + ["The oak table and the rug."] * 2 + ["The room and the wall."] * 9
    assert common_phrases(([text] for text in rooms), 10) == ("lamp", "red sofa", "sofa")
