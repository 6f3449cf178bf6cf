"""Bad input: exit status 2, one message that names the cause, and no traceback."""

import json
import shutil

import pytest
import typer

from memcap_ray.cli.main import app


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nothing.yaml", "config nothing.yaml does not exist; the shipped ones are"),
        ("run flickr8k train.epoch=3", "did you mean 'train.epochs'"),
        ("run flickr8k", "say where the data is"),
        ("run flickr8k data.source={tmp}/none.json out={tmp}/out", "none.json does not exist"),
        ("run scenes data.dataset={data} evaluate.split=dev out={tmp}/out", "has no 'dev' split"),
        ("train flickr8k_scst data.dataset={data}", "needs train.init=MODEL"),
        ("study ablation scenes", "needs model.kind=imap"),
        ("extract {tmp}/none", "there is no dataset at"),
        ("caption {tmp}/none.jpg --model {model}", "none.jpg does not exist"),
        ("caption {tmp}/text.jpg --model {model}", "text.jpg: it is not an image"),
        ("caption {image} --model {data}", "is a dataset, not a model"),
        ("caption {image} --model {model} --beam 0", "'beam' cannot be 0"),
        ("caption nobody --data {data} --model {model}", "no image with id 'nobody'"),
        ("caption {image} --model {other} --memory {bank}", "was built with another model"),
        ("evaluate --model {other} --memory {bank} --data {data}", "was built with another model"),
        ("evaluate --data {data}", "say what to evaluate"),
        ("caption {image} --model Some/Hub-Model", "say hf:Some/Hub-Model"),
        ("run scenes model.kind=custom model.custom.path=nowhere:Decoder out={tmp}/out", "cannot import nowhere"),
        ("caption {image} --model {model} --prefix A --prefix=B", "--prefix is given 2 times"),
        ("data import a.csv --out {tmp}/out --join --no-join", "--join and --no-join contradict each other"),
        ("run scenes train.epochs=1 out={tmp}/out train.epochs=2", "train.epochs=2 would undo train.epochs=1"),
        ("data show {data} train.epochs=1 train=null", "train=null would undo train.epochs=1"),
        ("memory set {bank}", "say what to set"),
        ("memory set {bank} --weight 2", "'weight' cannot be 2"),
        ("memory correct {bank} --model {model} --image {tmp}/text.jpg --caption hello", "it is not an image"),
    ],
)
def test_one_clear_message(command, message, cli, model, ngram_model, bank, scenes, tmp_path):
    (tmp_path / "text.jpg").write_text("no picture")
    places = {"model": model.location, "other": ngram_model.location, "bank": bank, "data": scenes.location}
    result = cli(
        *(word.format(tmp=tmp_path, image=next(scenes.examples()).image, **places) for word in command.split())
    )
    assert (result.code, result.out) == (2, "")
    assert len(result.err.splitlines()) == 1
    assert message in result.err


def test_one_unreadable_image_does_not_stop_the_others(cli, model, scenes, tmp_path):
    (tmp_path / "empty.png").touch()
    image = next(scenes.examples()).image
    result = cli("caption", tmp_path / "empty.png", image, "--model", model.location, "--json", "--evidence")
    bad, good = map(json.loads, result.out.splitlines())
    assert (result.code, bad.keys()) == (2, {"image", "error"})
    assert good["words"][0].keys() == {"word", "sentence", "regions", "tokens", "confidence", "reason", "fact"}


def single_options(command, words=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from single_options(inner, (*words, name))
    for option in command.params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            yield words, option.opts[0]


def test_no_option_of_any_command_drops_a_value(cli):
    options = list(single_options(typer.main.get_command(app)))
    assert (("memory", "correct"), "--caption") in options
    for words, flag in options:
        result = cli(*words, flag, "1", flag, "2")
        assert result.code == 2 and f"{flag} is given 2 times" in result.err


def test_an_image_past_the_limit_is_refused_unread(cli, model, scenes, tmp_path):
    with shutil.copy(next(scenes.examples()).image, tmp_path / "huge.png").open("ab") as file:
        file.truncate(1 << 40)  # a terabyte of holes, which no machine could read
    for flags in ([], ["--out", tmp_path / "out.csv"], ["--format", "txt"]):
        result = cli("caption", tmp_path / "huge.png", "--model", model.location, *flags)
        assert result.code == 2 and "more than 1,000,000,000 bytes" in result.err
