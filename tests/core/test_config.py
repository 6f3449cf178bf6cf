import pytest

from memcap_ray import InputError
from memcap_ray.core.config import load_config, shipped_configs
from memcap_ray.recipe import RunConfig


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_loads_by_name_or_path_from_anywhere(name, tmp_path, monkeypatch):
    by_file = load_config(RunConfig, str(shipped_configs()[name]))
    monkeypatch.chdir(tmp_path)
    assert load_config(RunConfig, name) == load_config(RunConfig, f"configs/{name}.yaml") == by_file


def test_overrides_take_their_type_from_the_key():
    given = ["out=007", "data.name=no", "train.learning_rate=1e-4", "study.seeds=[3, 4]", "train.images=null"]
    config = load_config(RunConfig, "scenes", [*given, "memory.enabled=false", "data.source=a=b #1.json"])
    assert (config.out, config.data.name, config.data.source) == ("007", "no", "a=b #1.json")
    assert (config.train.learning_rate, config.study.seeds, config.train.images) == (1e-4, (3, 4), None)
    assert not config.memory.enabled
    assert config.encoder.kind == "builtin"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "unknown config key 'train.epoch'; did you mean 'train.epochs'"),
        ("shards=3", "did you mean 'memory.shards'"),
        ("data.scenes.trian=3", "did you mean 'data.scenes.train'"),
        ("train.epochs=many", "'train.epochs' cannot be 'many'"),
        ("train.learning_rate=nan", "'train.learning_rate' cannot be 'nan'"),
        ("scst.samples=1", "scst.baseline=greedy"),
        ("epochs", "expected KEY=VALUE"),
        ("study.seeds=[1,", "not a valid list"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config(RunConfig, None, [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("out: Größe\r\ntrain:\r\n  learning_rate: 1e-4\r\n".encode(encoding))
    config = load_config(RunConfig, str(tmp_path / "c.yaml"))
    assert (config.out, config.train.learning_rate) == ("Größe", 1e-4)


def test_a_value_in_a_file_means_what_was_typed(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "out: 2024-01-31\noverwrite: yes\nseed: 010\ndata: {name: 007, caption_column: [no, en], sheet: 12:30}\n"
        "model: {kind: custom, custom: {path: 'a:B', options: {width: 16, rate: 1.0e-3, bias: false}}}\n"
    )
    config = load_config(RunConfig, str(tmp_path / "c.yaml"))
    assert (config.out, config.overwrite, config.seed) == ("2024-01-31", True, 10)
    assert (config.data.name, config.data.caption_column, config.data.sheet) == ("007", ("no", "en"), "12:30")
    assert config.model.custom.options == {"width": 16, "rate": 0.001, "bias": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: [", "not valid YAML"),
        ("seed:\xa03\nout: a\n", "no-break space"),
        ("out: Größe".encode("cp1252"), "save it as UTF-8"),
        ("- a\n", "must hold keys and values"),
        ("train:\n  epochs: 1\ntrain:\n  images: 5\n", "duplicate key"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        load_config(RunConfig, str(tmp_path / "c.yaml"))
