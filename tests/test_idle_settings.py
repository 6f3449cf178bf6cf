"""A setting that is accepted either takes effect or is warned of."""

import warnings

import pytest

from memcap_ray import Captioner
from memcap_ray.core.config import load_config
from memcap_ray.recipe import RunConfig

IDLE = [
    ({"temperature": 2}, "temperature has no effect without sample"),
    ({"seed": 1}, "seed has no effect without sample"),
    ({"sample": True, "seed": 1, "beam": 2}, "beam has no effect with sample"),
    ({"sample": True, "seed": 1, "length_penalty": 2}, "length_penalty has no effect with sample"),
    ({"require": ["new"], "beam": 1}, "beam 1 is raised"),
]


@pytest.mark.parametrize(("options", "message"), IDLE)
def test_python_warns_at_the_callers_line_and_still_captions(model, bank, files, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert Captioner.load(model.source, bank).caption(files[0], **options)
    assert [warning.filename for warning in caught] == [__file__]


def test_settings_that_work_get_no_warning(model, bank, files):
    with warnings.catch_warnings(action="error", category=UserWarning):
        for options in ({"sample": True, "temperature": 2, "seed": 1}, {"beam": 2, "length_penalty": 2, "seed": None}):
            assert Captioner.load(model.source, bank).explain(files[0], **options)


def test_the_command_line_warns(cli, bank, files, scenes, tmp_path):
    for out in ([], ["--out", tmp_path / "out.csv"]):
        assert "beam has no effect" in cli("caption", files[0], "--memory", bank, "--sample", "--beam", 2, *out).err
    result = cli("extract", tmp_path / "missing", "train.epochs=2")
    assert "train.epochs has no effect in this command" in result.err


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        ("model.kind=ngram train.epochs=3", "with model.kind=ngram"),
        ("model.imap.language=false", "with model.kind=lstm"),
        ("method=ngram", "with model.kind=lstm"),
        ("encoder.detector_size=512", "with encoder.kind=grid"),
        ("model.kind=pretrained encoder.grid=2", "with encoder.kind=pretrained"),
        ("scst.samples=3", "with scst.epochs=0"),
        ("memory.enabled=false memory.shards=3", "with memory.enabled=false"),
        ("memory.tune.enabled=false memory.tune.images=9", "with memory.tune.enabled=false"),
        ("train.init=runs/a model.lstm.hidden=8", "with train.init"),
        ("scst.epochs=0", None),
        ("memory.enabled=false", None),
        ("scst.epochs=1 scst.samples=3", None),
        ("model.kind=auto train.epochs=3", None),
        ("model.kind=ngram model.pretrained.prompt=Hi", None),
    ],
)
def test_an_override_that_another_setting_idles_is_explained(overrides, why):
    given = overrides.split()
    assert load_config(RunConfig, None, given).why_unused(given[-1].partition("=")[0]) == why
