"""Bad input: exit status 2, one message that names the cause, and no traceback."""

import json

import pytest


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
        ("memory set {bank}", "say what to set"),
        ("memory set {bank} --weight 2", "'weight' cannot be 2"),
        ("memory correct {bank} --model {model} --image {tmp}/text.jpg --caption hello", "it is not an image"),
    ],
)
def test_one_clear_message(command, message, cli, model, imap_model, bank, scenes, tmp_path):
    (tmp_path / "text.jpg").write_text("no picture")
    places = {"model": model.location, "other": imap_model.location, "bank": bank, "data": scenes.location}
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
    assert good["words"][0].keys() == {"word", "sentence", "regions", "tokens"}
