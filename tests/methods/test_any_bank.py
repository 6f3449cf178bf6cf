"""Any method can use any bank whose image encoder it shares, with no rebuild."""

import shutil

import pytest

from memcap_ray import Captioner, InputError
from memcap_ray.memory.bank.store import Bank
from memcap_ray.methods.mixture import Mixing
from tests import support


@pytest.fixture(scope="module")
def lstm(scenes, siglip, tmp_path_factory):
    """A decoder that is trained on the n-gram model's backbone."""
    settings = "encoder.kind=grid", f"encoder.backbone={siglip}", "encoder.grid=2", "train.epochs=3"
    return support.train_here(scenes, tmp_path_factory.mktemp("lstm-on-siglip"), *settings)


def test_feis_method_on_an_ngram_bank_equals_the_same_on_a_bank_of_its_own(lstm, ngram_bank, files, tmp_path):
    own = support.make_bank(lstm, tmp_path / "own", mixing=Mixing(), limit=40)
    before = Bank(ngram_bank).digest
    as_guest, at_home = (Captioner.load(lstm.source, bank).explain(files) for bank in (ngram_bank, own))
    assert [caption.caption for caption in as_guest] == [caption.caption for caption in at_home]
    assert all(token.neighbours for word in as_guest[0].words for token in word.tokens)
    assert Bank(ngram_bank).digest == before


def test_the_ngram_method_on_a_decoders_bank_equals_the_same_on_its_own(lstm, ngram_model, ngram_bank, files, tmp_path):
    decoders = support.make_bank(lstm, tmp_path / "memory", limit=40)
    as_guest, at_home = (Captioner.load(ngram_model.source, bank).caption(files) for bank in (decoders, ngram_bank))
    assert as_guest == at_home


@pytest.mark.parametrize("kind", ["decoder", "ngram"])
def test_any_bank_can_switch_to_copying_and_back(model, bank, ngram_bank, files, cli, tmp_path, kind):
    folder = shutil.copytree((bank if kind == "decoder" else ngram_bank).path, tmp_path / "memory")
    captioner, method = Captioner.load(memory=folder), Bank(folder).manifest.method
    before = captioner.caption(files)
    assert cli("memory", "set", folder, "--method", "copying").code == 0
    assert set(captioner.caption(files)) <= {caption for image in Bank(folder).images() for caption in image.captions}
    assert cli("memory", "set", folder, "--method", method).code == 0
    assert captioner.caption(files) == before


def test_what_a_guest_model_corrects_holds_for_the_banks_own(lstm, ngram_bank, files, tmp_path):
    folder = shutil.copytree(ngram_bank.path, tmp_path / "memory")
    Captioner.load(lstm.source, folder).correct(files[0], "Part ZX-9.", teach=True)
    assert Captioner.load(memory=folder).caption(files[0]) == "Part ZX-9."
    assert Captioner.load(lstm.source, folder).caption(support.copy_of(files[0], 0.7, 80)) == "Part ZX-9."


def test_a_model_with_another_image_encoder_is_told_to_rebuild(model, ngram_bank):
    with pytest.raises(InputError, match="memcap memory rebuild"):
        Captioner.load(model.source, ngram_bank)


def test_a_model_that_a_bank_was_not_tuned_with_says_why_its_confidence_is_zero(lstm, shop, cli, files):
    warning = "tuned with another model"
    assert warning in cli("caption", files[0], "--memory", shop.bank, "--model", lstm.source).err
    assert warning not in cli("caption", files[0], "--memory", shop.bank).err
