import numpy as np
import pytest
import torch

from memcap_ray.core.config import load_config
from memcap_ray.encoders.base import Features
from memcap_ray.models.config import LstmConfig
from memcap_ray.models.decoder import Captions, Regions
from memcap_ray.models.lstm import AttentionLstm
from memcap_ray.recipe import RunConfig
from memcap_ray.text.lexicon import END, SPECIAL_TOKENS, START, Vocabulary

VOCABULARY = Vocabulary(words=[*SPECIAL_TOKENS, *"abcde"])
CAPTIONS = [[[4, 5, END], [6, 7, 8, 4, END]], [[5, END]], [[8, 8, 7, END]]]


def features(counts, width):
    random = np.random.default_rng(0)
    return [Features.of(random.normal(size=(count, width))) for count in counts]


@pytest.fixture
def lstm():
    torch.manual_seed(0)
    return AttentionLstm(
        LstmConfig(embedding=5, hidden=6, attention=4, whole_image=False), len(VOCABULARY), 7, 7
    ).eval()


def by_the_equations(lstm, image, tokens):
    """One unpadded image and caption, through torch's own LSTM cell."""
    cell = torch.nn.LSTMCell(5 + 6, 6)
    cell.load_state_dict(
        {
            "weight_ih": torch.cat([lstm.word_gates.weight, lstm.image_gates.weight], 1),
            "weight_hh": lstm.hidden_gates.weight,
            "bias_ih": lstm.word_gates.bias,
            "bias_hh": torch.zeros(24),
        }
    )
    regions, state = lstm.regions(torch.from_numpy(image.vectors_MD).float()), None
    for previous in [START, *tokens[:-1]]:
        state = cell(torch.cat([lstm.embedding.weight[previous], regions.mean(0)]), state)  # Eq. 1
        alpha = lstm.score(torch.tanh(lstm.query(state[0]) + lstm.key(regions)))[:, 0].softmax(0)  # Eq. 2
        yield lstm.output(torch.cat([state[0], alpha @ regions])).log_softmax(0)  # Eq. 3 and 4


def test_a_padded_batch_equals_the_equations_one_caption_at_a_time(lstm):
    images = features([3, 1, 4], 7)
    regions, captions = Regions.collate(images, VOCABULARY), Captions.collate(CAPTIONS)
    rows = [
        row
        for image, captions in zip(images, CAPTIONS, strict=True)
        for tokens in captions
        for row in by_the_equations(lstm, image, tokens)
    ]
    expected = torch.stack(rows)
    torch.testing.assert_close(lstm.log_probs(regions, captions), expected)
    torch.testing.assert_close(lstm.loss(regions, captions), -expected.gather(1, captions.targets_N[:, None]).sum())


def test_stepping_word_by_word_equals_teacher_forcing(lstm):
    regions, captions = Regions.collate(features([3, 1, 4], 7), VOCABULARY), Captions.collate(CAPTIONS)
    state, steps = lstm.reorder(lstm.start(regions), captions.image_C), []
    for tokens_C in captions.inputs_CT.T:
        steps.append(lstm.step(state, tokens_C))
        state = steps[-1].state
    for name, whole in (("log_probs_RV", lstm.log_probs), ("context_RH", lstm.contexts)):
        stepped = torch.stack([getattr(step, name) for step in steps], 1)[captions.mask_CT]
        torch.testing.assert_close(stepped, whole(regions, captions))


def test_it_trains_under_bf16_autocast(lstm):
    regions, captions = Regions.collate(features([3, 1, 4], 7), VOCABULARY), Captions.collate(CAPTIONS)
    with torch.autocast("cpu", torch.bfloat16):
        loss = lstm.loss(regions, captions)
    loss.backward()
    assert loss.item() == pytest.approx(lstm.loss(regions, captions).item(), rel=0.02)
    assert all(parameter.grad.isfinite().all() for parameter in lstm.parameters())


def test_one_step_of_the_coco_recipe_at_its_real_sizes_lowers_the_loss():
    config = load_config(RunConfig, "coco")
    torch.manual_seed(0)
    lstm = AttentionLstm(config.model.lstm, 10_000, 2048, 2048).eval()
    regions = Regions.collate(features([config.encoder.regions] * 2, 2048), VOCABULARY)
    captions = Captions.collate(torch.randint(4, 10_000, (2, 5, config.model.max_words)).tolist())
    before = lstm.loss(regions, captions)
    before.backward()
    torch.optim.AdamW(lstm.parameters(), config.train.learning_rate, fused=True).step()
    assert lstm.loss(regions, captions) < before
