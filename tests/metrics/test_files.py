import json

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.data.config import ImportOptions
from memcap_ray.data.dataset import Dataset, Example
from memcap_ray.metrics.files import Pairs, read_pairs

TRUTH = [(1, "a dog"), (2, "a café"), (1, "a puppy"), (3, "a bus")]
EXPECTED = Pairs(["1", "2"], ["dog", "café"], [["a dog", "a puppy"], ["a café"]], unpredicted=1)


def rows(*pairs):
    return [{"image_id": id, "caption": caption} for id, caption in pairs]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "truth.json").write_text(json.dumps({"annotations": rows(*TRUTH)}))

    def read(predictions, references="truth.json", encoding="utf-8"):
        text = predictions if isinstance(predictions, str) else json.dumps(predictions, ensure_ascii=False)
        (tmp_path / "said.json").write_text(text, encoding)
        return read_pairs(tmp_path / "said.json", tmp_path / references)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_of_predictions_gives_the_same_pairs(read, encoding):
    assert read(rows(("2", "café"), (1.0, "dog")), encoding=encoding) == EXPECTED
    assert read({"imgToEval": {"1": {"caption": "dog"}, "2": {"caption": "café"}}}, encoding=encoding) == EXPECTED


def test_a_dataset_serves_as_references_and_other_splits_are_not_missed(read, tmp_path):
    captions = {"1": ["a dog", "a puppy"], "2": ["a café"], "3": ["a bus"], "4": ["a cat"]}
    examples = [Example(id, "", id, texts, "train" if id == "4" else "test") for id, texts in captions.items()]
    Dataset.write(tmp_path / "set", "set", examples)
    assert read(rows((1, "dog"), (2, "café")), "set") == EXPECTED


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (rows((1, "a"), ("1", "b")), "more than one caption for image '1'"),
        ('{"imgToEval": {"1": {"caption": "a"}, "1": {"caption": "b"}}}', "key '1' more than once"),
        (rows((1, "a"), (8, "b"), (9, "c")), r"no reference caption for 2 images \('8', '9'\)"),
        (rows(("1.jpg", "a")), "its ids look like '1'"),
        (rows((1, None)), r"entry 1 \(image 1\) has caption null"),
        (rows((True, "a")), "has image_id true"),
        ([{"id": 1, "caption": "a"}], "entry 1 needs an image_id and a caption"),
        ({"annotations": []}, "references, which come second"),
        ([], "holds no predictions"),
        ("[{\n]", "not valid JSON.*line 2"),
    ],
)
def test_bad_predictions_get_one_clear_message(read, predictions, message):
    with pytest.raises(InputError, match=message):
        read(predictions)


def test_bad_references_get_one_clear_message(read):
    with pytest.raises(InputError, match="is given twice"):
        read(rows((1, "a")), "said.json")
    with pytest.raises(InputError, match=r"absent\.json does not exist"):
        read(rows((1, "a")), "absent.json")


def test_a_table_is_paired_by_its_paths_before_its_ids_and_can_hold_its_own_references(tmp_path):
    (table := tmp_path / "out.csv").write_text(
        "id,image,Title,caption,unfamiliar\n2,2024/a.jpg,a dog,dog,\n1,2025/a.jpg,a café,None,\n3,b.jpg,a bus,,True\n"
    )
    wanted = Pairs(["2", "1"], ["dog", "None"], [["a dog"], ["a café"]], unpredicted=1)
    assert read_pairs(table, table, ImportOptions(caption_column="Title")) == wanted
    (truth := tmp_path / "truth.csv").write_text("id,image,text\n1,/x/2024/a.jpg,a dog\n2,/x/2025/a.jpg,a café\n")
    assert read_pairs(table, truth) == Pairs(["1", "2"], wanted.captions, wanted.references, unpredicted=0)
    truth.write_text("image,text\n2023/a.jpg,a cow\n2025/a.jpg,a café\n")
    with pytest.raises(InputError, match="no reference caption for image '2'"):
        read_pairs(table, truth)
