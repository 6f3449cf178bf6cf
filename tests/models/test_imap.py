import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from memcap_ray.core.errors import InputError
from memcap_ray.models.config import ImapConfig
from memcap_ray.models.decoder import Captions, Regions
from memcap_ray.models.imap.model import Imap
from memcap_ray.text.lexicon import BREAK, END, START
from tests.models import imap_reference

VOCABULARY, REGION_WIDTH = 11, 7
PHRASES = [[[4, 5], [6], [], [7, 8, 9]], [[10], [4, 6]], [[5, 5], [9], [8]]]
# As a sampler leaves them: out of length order, two for one image, with empty sentences, and cut short.
CAPTIONS = [[[4, 5, BREAK, 6, END], [END]], [[BREAK, 7, BREAK, BREAK, 8, 9, BREAK, 10]], [[9, 4, BREAK]]]

every_variant = pytest.mark.parametrize(
    ("attention", "language"),
    [(attention, language) for attention in ("key_value", "plain", "coverage") for language in (True, False)],
)


def make_model(attention="key_value", language=True, **settings):
    """Every width differs and every weight is random, so that no mix-up hides behind a shape or a zero."""
    sizes = {"embedding_width": 5, "hidden_width": 6, "topic_width": 4, "slot_width": 3, "attention_width": 8}
    settings = {"dropout": 0, "epsilon": 0.1, "word_weight": 0.7, "time_weight": 0.3, **sizes, **settings}
    model = Imap(ImapConfig(attention=attention, language=language, **settings), VOCABULARY, REGION_WIDTH).double()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.7)
        # Centre and spread the confidence, so that some words halt at once and others reach the cap.
        words = model._teacher_force(make_regions(), Captions.collate(CAPTIONS))[2]
        seen, last = torch.cat([halts for word in words for halts in word.halts_R1]), model.words.confidence[-1]
        seen = seen[seen.isfinite()]
        last.bias.sub_(seen.median()).mul_(2 / seen.std())
        last.weight.mul_(2 / seen.std())
    return model


def make_regions():
    """Padded regions hold noise and words, which must not matter."""
    vectors_BMD = torch.randn(3, 4, REGION_WIDTH, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    mask_BM = torch.arange(4) < torch.tensor([len(phrases) for phrases in PHRASES])[:, None]
    phrases_BMP = torch.full((3, 4, 3), 7)
    phrases_BMP[mask_BM] = torch.tensor([(phrase + [START] * 3)[:3] for phrases in PHRASES for phrase in phrases])
    return Regions(vectors_BMD, mask_BM, vectors_BMD.mean(1), phrases_BMP)


def reference_traces(model, label_smoothing=0.0):
    vectors_BMD = make_regions().vectors_BMD
    return [
        imap_reference.run(model, vectors_BMD[image, : len(PHRASES[image])], PHRASES[image], tokens, label_smoothing)
        for image, captions in enumerate(CAPTIONS)
        for tokens in captions
    ]


def step_through(model, regions, captions):
    """Log-probabilities, contexts and attention, one row for each real token."""
    state, steps = model.reorder(model.start(regions), captions.image_C), []
    for tokens_C in captions.inputs_CT.T:
        steps.append(model.step(state, tokens_C))
        state = steps[-1].state
    names = ("log_probs_RV", "context_RH", "attention_RM")
    return [torch.stack([getattr(step, name) for step in steps], 1)[captions.mask_CT] for name in names]


def gradients(model, value):
    """Raises if a parameter takes no part, as DDP would."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(value, parameters, retain_graph=True), strict=True))


@every_variant
def test_values_and_gradients_equal_the_plain_equations(attention, language):
    model, regions, captions = make_model(attention, language), make_regions(), Captions.collate(CAPTIONS)
    traces = reference_traces(model, label_smoothing=0.1)
    steps = {count for trace in traces for count in trace.steps}
    assert len(steps) >= 3 and model.config.max_attention_steps in steps
    assert any(len(set(together)) > 1 for together in zip(traces[0].steps, traces[2].steps, strict=False))

    loss, expected_loss = model.loss(regions, captions, label_smoothing=0.1), sum(trace.loss for trace in traces)
    assert_close(loss, expected_loss)
    assert_close(gradients(model, loss), gradients(model, expected_loss))
    assert all(gradient.any() for gradient in gradients(model, loss).values())

    log_probs_NV = model.log_probs(regions, captions)
    expected_NV = torch.stack([row for trace in traces for row in trace.log_probs])
    assert_close(log_probs_NV, expected_NV)
    rewards_NV = torch.randn_like(expected_NV)
    assert_close(
        gradients(model, (rewards_NV * log_probs_NV).sum()), gradients(model, (rewards_NV * expected_NV).sum())
    )

    states_NH = torch.stack([row for trace in traces for row in trace.states])
    assert_close(model.contexts(regions, captions)[:, : model.config.hidden_width], states_NH)
    attention_NM = torch.nn.utils.rnn.pad_sequence([row for trace in traces for row in trace.attention], True)
    assert_close(step_through(model, regions, captions)[2], attention_NM)


@pytest.mark.parametrize("settings", [{"max_attention_steps": 1}, {"epsilon": 0.999999}, {"epsilon": 1e-30}])
def test_rows_that_all_halt_together_equal_the_plain_equations(settings):
    model = make_model(**settings)
    traces = reference_traces(model)
    assert len({count for trace in traces for count in trace.steps}) == 1
    loss, expected = model.loss(make_regions(), Captions.collate(CAPTIONS)), sum(trace.loss for trace in traces)
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@every_variant
def test_stepping_equals_teacher_forcing(attention, language):
    model, regions, captions = make_model(attention, language), make_regions(), Captions.collate(CAPTIONS)
    log_probs_NV, contexts_NH, attention_NM = step_through(model, regions, captions)
    assert_close(log_probs_NV, model.log_probs(regions, captions))
    assert_close(contexts_NH, model.contexts(regions, captions))
    assert contexts_NH.shape[1] == model.context_width
    ones_N = torch.ones(len(captions.targets_N), dtype=torch.float64)
    assert_close(log_probs_NV.exp().sum(1), ones_N)
    assert_close(attention_NM.sum(1), ones_N)


@every_variant
def test_a_padded_batch_equals_its_images_one_at_a_time(attention, language):
    model, regions = make_model(attention, language), make_regions()
    alone = []
    for image, phrases in enumerate(PHRASES):
        real = (slice(image, image + 1), slice(len(phrases)))
        single = Regions(
            regions.vectors_BMD[real], regions.mask_BM[real], regions.image_BG[real[0]], regions.phrases_BMP[real]
        )
        alone.append(model.log_probs(single, Captions.collate([CAPTIONS[image]])))
    assert_close(model.log_probs(regions, Captions.collate(CAPTIONS)), torch.cat(alone))


@every_variant
def test_reordering_commutes_with_stepping_and_leaves_the_state_alone(attention, language):
    model = make_model(attention, language)
    state = model.start(make_regions())
    for tokens in ([START] * 3, [4, BREAK, 5], [BREAK, 6, 7]):
        state = model.step(state, torch.tensor(tokens)).state
    rows_R, tokens_R = torch.tensor([2, 0, 2, 2]), torch.tensor([8, 9, BREAK])
    before = model.step(state, tokens_R)
    reordered = model.step(model.reorder(state, rows_R), tokens_R[rows_R])
    assert_close(reordered.log_probs_RV, before.log_probs_RV[rows_R])
    assert_close(reordered.state, model.reorder(before.state, rows_R))
    assert torch.equal(model.step(state, tokens_R).log_probs_RV, before.log_probs_RV)


@pytest.mark.parametrize(("attention", "remembers"), [("key_value", True), ("coverage", True), ("plain", False)])
def test_only_the_attention_carries_one_sentence_into_the_next(attention, remembers):
    model = make_model(attention)
    captions = Captions.collate([[[4, 5, BREAK, END], [9, 8, BREAK, END]]])
    log_probs_NV = model.log_probs(make_regions(), captions)
    assert torch.allclose(log_probs_NV[3], log_probs_NV[7]) != remembers


@pytest.mark.parametrize(("eos_logit", "distance"), [(50, 2**0.5), (-50, 0)])
def test_the_stop_decision_moves_a_key_only_where_the_sentence_ends(eos_logit, distance):
    model, contexts = make_model(), []
    with torch.no_grad():
        model.output.bias[END] = eos_logit
        for stop_logit in (50, -50):
            model.stop.bias.fill_(stop_logit)
            contexts.append(model.contexts(make_regions(), Captions.collate(CAPTIONS)))
    lengths_N = contexts[0][:, : model.config.hidden_width].norm(dim=1)
    assert_close((contexts[0] - contexts[1]).norm(dim=1), distance * lengths_N)


@every_variant
def test_bfloat16_autocast_stays_close_to_float32(attention, language):
    model = make_model(attention, language, epsilon=1e-30).float()
    regions, captions = make_regions(), Captions.collate(CAPTIONS)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(regions, captions)
        log_probs_NV = step_through(model, regions, captions)[0]
    assert_close(loss, model.loss(regions, captions), rtol=0.02, atol=0)
    assert_close(log_probs_NV.exp().sum(1), torch.ones(len(log_probs_NV)))
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())


@pytest.mark.parametrize("logit", [-1000, 1000])
def test_a_saturated_confidence_leaves_the_gradients_finite(logit):
    model = make_model().float()
    torch.nn.init.constant_(model.words.confidence[-1].bias, logit)
    loss = model.loss(make_regions(), Captions.collate(CAPTIONS))
    assert all(gradient.isfinite().all() for gradient in gradients(model, loss).values())


def test_features_without_phrases_are_refused_with_the_fix():
    regions = make_regions()
    regions.phrases_BMP = None
    with pytest.raises(InputError, match=r"model\.imap\.language=false"):
        make_model().start(regions)
    model, captions = make_model(language=False), Captions.collate(CAPTIONS)
    assert_close(model.log_probs(regions, captions), model.log_probs(make_regions(), captions))


def test_the_config_loads_without_torch():
    script = "import sys, memcap_ray.models.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
