import json
import shutil

import pytest
import typer
from typer.testing import CliRunner

from memcap_ray.cli.score import score


def run(*arguments):
    app = typer.Typer()
    app.command()(score)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_perfect_captions_get_full_marks_as_text_and_as_json(tmp_path):
    texts = ["a dog runs on grass", "two men ride their bikes", "the red bus stops here"]
    rows = [{"image_id": id, "caption": text} for id, text in enumerate(texts)]
    (tmp_path / "said.json").write_text(json.dumps(rows[:2]))
    (tmp_path / "truth.json").write_text(json.dumps({"annotations": rows}))
    arguments = (tmp_path / "said.json", tmp_path / "truth.json", "--no-meteor")
    result = json.loads(run(*arguments, "--json"))
    assert [result[key] for key in ("CIDEr", "BLEU-4", "ROUGE-L")] == pytest.approx([1000, 100, 100])
    assert (result["images"], result["unpredicted"]) == (2, 1)
    assert run(*arguments).split()[:2] == ["CIDEr", "1000.00"]


def test_two_files_are_compared_image_by_image_in_whatever_order(cli, tmp_path):
    texts = [f"number {number} is dog{number} on mat{number}" for number in range(8)]
    rows = [{"image_id": id, "caption": text} for id, text in enumerate(texts)]
    half = [row | {"caption": "nothing"} if row["image_id"] < 4 else row for row in reversed(rows)]
    for name, content in (("truth", {"annotations": rows}), ("all", rows), ("half", half), ("few", rows[1:])):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    arguments = "score", tmp_path / "all.json", tmp_path / "truth.json", "--no-meteor", "--against"
    result = json.loads(cli(*arguments, tmp_path / "half.json", "--json").out)
    assert [result["CIDEr"], result["against"]["CIDEr"], result["gain"]["CIDEr"]] == pytest.approx([1000, 500, 500])
    assert result["gain"]["p_value"] == pytest.approx(2 / 2**4, abs=0.01)  # all four differences have one sign
    assert "Gain: +0.00 CIDEr (95% interval +0.00 to +0.00), p = 1" in cli(*arguments, tmp_path / "all.json").out
    refused = cli(*arguments, tmp_path / "few.json")
    assert refused.code == 2 and "1 are in one file only, such as '0'" in refused.err


def test_each_tag_of_a_list_is_one_unit_whatever_parts_them(tmp_path):
    truth = ["red,high heels,studio,side", "blue,still life,flat,icon", "green,high tide,coast,dawn"]

    def scores(said):
        for name, captions in (("said.json", said), ("truth.json", truth)):
            rows = [{"image_id": id, "caption": text} for id, text in enumerate(captions)]
            (tmp_path / name).write_text(json.dumps(rows if captions is said else {"annotations": rows}))
        return json.loads(run(tmp_path / "said.json", tmp_path / "truth.json", "--no-meteor", "--json"))

    respaced = scores([text.replace(",", "; ").title() for text in truth])
    assert (respaced["tokenizer"], respaced["CIDEr"]) == ("tags", pytest.approx(1000))
    half_a_tag = scores([truth[0].replace("high heels", "high tide"), *truth[1:]])
    assert half_a_tag["BLEU-1"] == pytest.approx(100 * 11 / 12)


@pytest.mark.shared_data
@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_a_third_partys_scores_are_reproduced(shared_data):
    predictions = shared_data / "stanford_text" / "scored_output_test.json"
    result = json.loads(run(predictions, predictions.with_name("para_captions_test.json"), "--json"))
    published = json.loads(predictions.read_bytes())["overall"]
    expected = {name.replace("Bleu", "BLEU").replace("_", "-"): 100 * value for name, value in published.items()}
    print(result, expected)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=0.01)
