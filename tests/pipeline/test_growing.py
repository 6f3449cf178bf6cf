"""`memory grow` from a user's own file."""

import json
import shutil

from memcap_ray.data.dataset import Dataset
from memcap_ray.memory.bank.store import Bank
from tests import support


def test_a_file_is_added_whole_changes_captions_and_is_erased_with_the_bank(model, scenes, cli, tmp_path):
    shutil.copytree(scenes.location.path, tmp_path / "dataset")
    bank = support.make_bank(model, tmp_path / "memory", limit=8)
    support.change_settings(bank, {"weight": 0.99})
    new = scenes.sample("train", 48)[8:]
    rows = ({"image": example.image, "id": f"new-{example.id}", "caption": "Quite new."} for example in new)
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))

    result = json.loads(cli("memory", "grow", bank, "--data", tmp_path / "more.jsonl", "--json").out)
    assert (result["added"]["added"], result["after"]["dataset"], result["weights_unchanged"]) == (40, "scenes", True)
    assert result["changed"] > 0 > result["gain"]["CIDEr"] and Bank(bank).manifest.counts.images == 48

    assert cli("memory", "remove", bank, f"new-{new[0].id}").code == cli("memory", "compact", bank).code == 0
    [imported] = (tmp_path / "memory-added").iterdir()
    assert {example.hash for example in Dataset(imported).examples()} == {example.hash for example in new[1:]}


def test_a_missing_file_or_images_for_a_dataset_are_refused(own_bank, scenes, cli, tmp_path):
    for arguments, message in [
        ([tmp_path / "none.csv"], "none.csv"),
        ([scenes.location, "--images", tmp_path], "leave out --images"),
    ]:
        refused = cli("memory", "grow", own_bank, "--data", *arguments)
        assert refused.code == 2 and message in refused.err
    assert [file.name for file in tmp_path.iterdir()] == ["memory"]
