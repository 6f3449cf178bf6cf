from dataclasses import replace
from itertools import chain, count

import numpy as np
import pytest
import torch

from memcap_ray import Captioner, InputError
from memcap_ray.data.dataset import Dataset
from memcap_ray.decoding.rules import apply_rules
from memcap_ray.decoding.search import sample
from memcap_ray.models.decoder import Captions
from memcap_ray.models.store import Model
from memcap_ray.text.lexicon import BREAK, END, START
from memcap_ray.training.feed import load_here
from memcap_ray.training.loop import TrainingStopped, train
from memcap_ray.training.objectives import Reward, SelfCritical, SentenceBalance, advantages
from memcap_ray.training.state import Workers
from tests.support import make_job, split_of, store_features, train_here


def ignore(metrics, step):
    pass


def recaptioned(dataset, folder, captions):
    new = Dataset.write(folder, "new", (replace(example, captions=captions(example)) for example in dataset.examples()))
    store_features(new)
    return new


def test_a_job_interrupted_in_each_stage_equals_an_uninterrupted_one(scenes, tmp_path):
    settings = ["train.images=32", "model.lstm.dropout=0.3", "train.checkpoint_minutes=0"]
    settings += ["scst={epochs: 1, batch_images: 8, samples: 2, learning_rate: 0.01}"]
    whole, taken = train_here(scenes, tmp_path / "whole", *settings), count(1)

    def failing(windows):
        for batch in chain.from_iterable(load_here(windows)):
            if next(taken) in (7, 12):
                raise KeyboardInterrupt
            yield [batch]

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(make_job(scenes, tmp_path / "cut", *settings), Workers(), ignore, failing)
    train(make_job(scenes, tmp_path / "cut", *settings), Workers(), ignore, failing)
    assert next(taken) == 8 + 4 + 2 + 1  # no step was taken twice
    resumed = Model.load(tmp_path / "cut" / "model")
    assert (resumed.fingerprint, resumed.manifest.training) == (whole.fingerprint, whole.manifest.training)


def test_a_damaged_checkpoint_is_named_and_deleting_it_starts_the_stage_again(scenes, tmp_path):
    job = make_job(scenes, tmp_path, "train.images=8", "train.epochs=1")
    train(job, Workers(), ignore)
    [checkpoint] = tmp_path.glob("checkpoints/*/xe-*.safetensors")
    whole = checkpoint.read_bytes()
    for damaged in (whole[:-20], whole.replace(b'"position"', b'"positron"'), whole.replace(b"/best.", b"/west.")):
        checkpoint.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{checkpoint.name}.*delete it"):
            train(job, Workers(), ignore)
    checkpoint.unlink()
    train(job, Workers(), ignore)
    assert checkpoint.read_bytes() == whole


def test_validation_cider_picks_the_checkpoint(model, scenes):
    from memcap_ray.metrics.cider import cider

    examples, record = list(scenes.examples("val")), model.manifest.training["xe"]
    captions = Captioner.load(model.location).caption([example.image for example in examples])
    best = max(record["curve"], key=lambda row: row["val_score"])["val_CIDEr"]
    assert cider(captions, [example.captions for example in examples]).mean() == pytest.approx(best)
    assert best > 2 * record["curve"][1]["val_CIDEr"]


def test_an_epoch_that_has_collapsed_is_not_kept_for_its_cider(scenes, tmp_path, monkeypatch):
    said = iter([*["A ring."] * 12, *(f"Ring {number}." for number in range(12))])
    monkeypatch.setattr("memcap_ray.text.lexicon.Vocabulary.decode", lambda *_: next(said))
    monkeypatch.setattr("memcap_ray.training.loop.cider", lambda captions, _: np.array([len(set(captions)) ** -0.2]))
    record = train_here(scenes, tmp_path, "train.images=8").manifest.training["xe"]
    collapsed, varied = record["curve"]
    assert collapsed["val_CIDEr"] > varied["val_CIDEr"] == record["best_cider"] and record["best_epoch"] == 2


def test_sentence_balance_weights_a_sentences_loss_by_its_rarity(imap_model, paragraphs):
    stock, rare = [5, 6], [7, 8, 9]
    tokens = [[*stock, BREAK, *rare, END], [*stock, END], [*stock, END], [*stock, END]]
    weights_N = SentenceBalance(tokens, power=0.5)(tokens)
    assert weights_N.tolist() == pytest.approx([0.8] * 3 + [1.6] * 4 + [0.8] * 9)

    decoder, captions = imap_model.decoder, Captions.collate([[paragraph] for paragraph in tokens])
    regions = imap_model.regions(next(split_of(imap_model, paragraphs).features())[:4])
    log_probs_NV = decoder.log_probs(regions, captions)
    said_N = log_probs_NV[range(16), captions.targets_N]
    words_N = said_N.where(captions.targets_N > BREAK, log_probs_NV[:, [END, BREAK]].logsumexp(1))
    extra = decoder.loss(regions, captions, weights_N=weights_N) - decoder.loss(regions, captions)
    torch.testing.assert_close(extra, -((weights_N - 1) * words_N).sum(), atol=1e-3, rtol=0)


def test_imaps_whole_image_vector_is_standardised_over_the_training_images(paragraphs, tmp_path):
    model = train_here(paragraphs, tmp_path, "model.kind=imap", "model.imap.whole_image=true", "train.epochs=1")
    images_BG = model.regions(next(split_of(model, paragraphs, "train").features())).image_BG
    layer = model.decoder.whole_image
    assert layer(images_BG).std(0).min() > 0.01 and layer(images_BG).mean(0).abs().max() < 1e-4


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_scst_raises_the_reward(scenes, tmp_path, kind):
    weak = train_here(scenes, tmp_path / "xe", f"model.kind={kind}", "train.epochs=6")
    scst = "scst={epochs: 7, batch_images: 16, learning_rate: 0.005, trigram_penalty: 1}"
    tuned = train_here(scenes, tmp_path / "scst", f"train.init={weak.location}", "train.epochs=0", scst)
    curve = tuned.manifest.training["scst"]["curve"]
    assert curve[-1]["reward"] > 1.2 * curve[1]["reward"]
    assert {"length", "dangling"} <= curve[-1].keys()


@pytest.mark.parametrize("baseline", ["mean", "greedy"])
def test_the_scst_gradient_is_reinforce_one_word_at_a_time(imap_model, paragraphs, tmp_path, baseline):
    scst = f"scst={{epochs: 1, samples: 2, baseline: {baseline}, trigram_penalty: 1}}"
    job = make_job(paragraphs, tmp_path, f"train.init={imap_model.location}", "train.epochs=0", scst)
    objective, [(_, batch), *_] = SelfCritical(job.decoder(), job), job.training.in_order(1)
    decoder, regions, greedy = objective.decoder, objective.regions(batch), baseline == "greedy"
    torch.manual_seed(0)
    loss, _ = objective(batch)
    torch.manual_seed(0)
    drawn = [hypothesis.tokens for hypothesis in sample(decoder, regions, objective.rules, 2 + greedy, greedy)]
    [rewards] = objective.reward(drawn, batch.captions)

    expected = 0
    for row in range(greedy, len(drawn)):
        state, said = decoder.start(regions), [START]
        for token in drawn[row]:
            step = decoder.step(state, torch.tensor(said[-1:]))
            policy = apply_rules(step.log_probs_RV, torch.tensor([said]), objective.rules).log_softmax(1)
            expected -= (rewards[row] - rewards[0 if greedy else 1 - row]) * policy[0, token]  # Eq. 19
            state, said = step.state, [*said, token]
    assert expected != 0
    ours, theirs = (torch.autograd.grad(value, list(decoder.parameters())) for value in (loss, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_the_xe_model_is_kept_when_scst_is_no_better(model, scenes, tmp_path):
    scst = "scst={epochs: 1, batch_images: 48, learning_rate: 1.0, average_epochs: 0}"
    kept = train_here(scenes, tmp_path, f"train.init={model.location}", "train.epochs=0", scst)
    assert kept.fingerprint == model.fingerprint
    assert kept.manifest.training["scst"]["best_epoch"] == 0


def test_a_dead_reward_stops_scst_and_keeps_the_xe_model(scenes, tmp_path):
    same = recaptioned(scenes, tmp_path / "data", lambda example: ["The same words."])
    with pytest.raises(TrainingStopped, match=r"dead reward.*model-xe"):
        train_here(same, tmp_path, "train.epochs=1", "scst={epochs: 1, batch_images: 32}")
    assert "same" in Model.load(tmp_path / "model-xe").vocabulary.words


def test_continuing_on_other_data_keeps_the_old_words_and_learns_another_script(model, scenes, tmp_path):
    sizes = {"small": "小的图形。", "large": "一个大图形。"}
    chinese = recaptioned(scenes, tmp_path / "data", lambda example: [sizes[example.truth["objects"][0]["size"]]])
    job = make_job(chinese, tmp_path, f"train.init={model.location}", "train.epochs=6")
    known = len(model.vocabulary)
    assert job.vocabulary.words[:known] == model.vocabulary.words
    assert torch.equal(job.decoder().embedding.weight[:known], model.decoder.embedding.weight)
    train(job, Workers(), ignore)
    examples = list(chinese.examples("test"))
    assert Captioner.load(tmp_path / "model").caption([example.image for example in examples]) == [
        example.captions[0] for example in examples
    ]


def test_the_reward_counts_the_end_of_the_sentence(model, scenes):
    references = [example.captions for example in scenes.examples("train")]
    whole = model.vocabulary.encode(references[0][0])
    assert whole[-1] == END
    [[ended, cut]] = Reward(model.vocabulary, references)([whole, whole[:-1]], references[:1])
    assert ended > cut > 0


def test_the_baselines():
    rewards = np.array([[1.0, 2.0, 6.0]])
    assert advantages(rewards, greedy_first=False).tolist() == [[-3, -1.5, 4.5]]
    assert advantages(rewards, greedy_first=True).tolist() == [[1, 5]]
