import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.data.dataset import Dataset, Example


def examples(count, folder="/photos"):
    return [
        Example(f"{n:03}", f"{folder}/{n}.jpg", digest(str(n)), [f"Größe {n}"], "val" if n % 4 else "train")
        for n in range(count)
    ]


def test_what_is_written_is_read_across_row_groups(tmp_path):
    written = examples(8200)
    dataset = Dataset.write(tmp_path, "pets", iter(written))
    assert list(dataset.examples()) == written
    assert list(dataset.examples("train")) == written[::4] and dataset.count("train") == 2050
    with pytest.raises(InputError, match="no 'test' split; it has train, val"):
        dataset.count("test")


def test_samples_are_nested(tmp_path):
    dataset = Dataset.write(tmp_path, "pets", examples(40))
    assert dataset.sample("val", 5) == dataset.sample("val", 20)[:5]
    assert dataset.sample("val", 99) == list(dataset.examples("val"))


def test_images_inside_the_folder_move_with_it(tmp_path):
    Dataset.write(tmp_path / "old", "pets", examples(2, tmp_path / "old"))
    (tmp_path / "old").rename(tmp_path / "new")
    assert list(Dataset(tmp_path / "new").examples()) == examples(2, tmp_path / "new")


def test_a_rewrite_replaces_the_table_and_a_refused_one_does_not(tmp_path):
    Dataset.write(tmp_path, "pets", examples(2))
    Dataset.write(tmp_path, "pets", examples(3))
    with pytest.raises(InputError, match="no images"):
        Dataset.write(tmp_path, "pets", [])
    assert list(Dataset(tmp_path).examples()) == examples(3) and len(list(tmp_path.glob("*.parquet"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data[:4] + bytes(60) + data[64:],
        lambda data: data.replace(b"captions", b"cartoons"),
    ],
    ids=["empty", "truncated", "first page", "column name"],
)
def test_a_damaged_table_is_named(tmp_path, damage):
    dataset = Dataset.write(tmp_path, "pets", examples(9))
    table = tmp_path / dataset.manifest.table
    table.write_bytes(damage(table.read_bytes()))
    with pytest.raises(InputError, match=f"{table.name}.*import the dataset again"):
        list(dataset.examples())
