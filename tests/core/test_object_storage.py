"""Datasets, images, features, models and banks on S3, against SeaweedFS on this machine's loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from pyarrow.fs import FileSelector, GcsFileSystem

from memcap_ray import Captioner, InputError
from memcap_ray.core import s3, storage
from memcap_ray.core.errors import StorageError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.encoders.store import FeatureStore
from tests import support
from tests.s3_proxy import s3_error
from tests.support import upload


def test_a_failed_write_leaves_the_old_object_and_nothing_else(bucket):
    file = bucket / "atomic/é 1.txt"
    file.write_text("old")
    with pytest.raises(RuntimeError), file.publish() as draft:
        draft.write(b"half")
        raise RuntimeError
    fs, path = file.parent.resolve()
    listed = fs.get_file_info(FileSelector(path))
    assert [info.base_name for info in listed] == ["é 1.txt"] and file.read_bytes() == b"old"


def test_import_features_and_training_give_what_they_do_on_a_disk(bucket, scenes, tmp_path):
    source, lines = tmp_path / "pets", ["image,caption,split\n", "../photos/gone.png,A ghost.,val\n"]
    for number, example in enumerate(scenes.sample("train", 6)):
        Location(source / f"photos/猫 {number}.PNG").write_bytes(Path(example.image).read_bytes())
        lines.append(f'../photos/猫 {number}.png,"{example.captions[0]}",{"train" if number > 1 else "val"}\n')
    Location(source / "tables/captions.csv").write_text("".join(lines))

    def stages(source, out):
        dataset = import_dataset(source / "tables", out / "dataset", name="pets")
        fingerprint = support.store_features(dataset).fingerprint
        features = FeatureStore(Dataset(dataset.location), fingerprint).read(
            [example.hash for example in dataset.examples()]
        )
        model = support.train_here(dataset, out, "train.epochs=1")
        assert b"gone.png does not exist" in (out / "dataset/skipped.jsonl").read_bytes()
        return (
            dataset.manifest,
            np.stack([image_features.vectors_MD for image_features in features]).tobytes(),
            model.fingerprint,
        )

    assert stages(upload(source, bucket / "pets"), bucket / "run") == stages(
        Location(source), Location(tmp_path / "run")
    )


def test_a_large_file_goes_up_in_parts_and_is_never_copied_on_the_server(bucket):
    data = os.urandom(20 << 20)
    (file := bucket / "large").write_bytes(data)
    stored = s3.get(file.uri)
    assert stored.data == data and stored.etag.endswith('-3"')  # the ETag of a multipart upload counts its parts


def test_a_limit_on_a_files_size_costs_no_second_request(bucket, s3_proxy):
    (file := bucket / "photo").write_bytes(b"12345")
    assert file.read_bytes(limit=5) == b"12345"
    assert [request.method for request in s3_proxy.requests] == ["PUT", "GET"]
    with pytest.raises(InputError, match=f"cannot read {file}: it has more than 4 bytes"):
        file.read_bytes(limit=4)


def test_the_server_honours_conditional_writes(bucket):
    uri = (bucket / "file").uri
    assert s3.put_if(uri, b"0", '"0123"') is None and s3.get(uri) is None
    first = s3.put_if(uri, b"1", None)
    assert s3.put_if(uri, b"2", None) is None
    assert s3.put_if(uri, b"3", first) and s3.put_if(uri, b"4", first) is None
    current = s3.get(uri).etag
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: s3.put_if(uri, b"rival %d" % number, current), range(8)))
    assert [s3.get(uri).etag] == list(filter(None, won))


def test_the_same_commands_give_the_same_bank_there_as_on_a_disk(bucket, model, scenes, cli, tmp_path):
    image, remote_model = next(scenes.examples("test")).image, upload(model.source, bucket / "model")
    (bucket / "a.png").write_bytes(Path(image).read_bytes())
    said = []
    for bank, source in ((bucket / "bank", remote_model), (tmp_path / "bank", model.source)):
        model_and, other = ["--model", source], list(scenes.examples("test"))[1].image
        for edit in (
            ["build", bank, *model_and, "--data", scenes.location],
            ["correct", bank, "--image", other, "--caption", "A cat."],
            ["add", bank, "--data", scenes.location, "--split", "val"],
            ["remove", bank, next(scenes.examples("train")).id],
            ["rollback", bank, "2"],
            ["rebuild", bank, *model_and],
            ["compact", bank],
            ["repair", bank],
            ["verify", bank],
        ):
            assert (done := cli("memory", *edit)).code == 0, (edit, done.err)
        captioner = Captioner.load(str(source), str(bank))
        said.append((captioner.explain(str(bucket / "a.png")), captioner.caption(other), len(Location(bank).walk())))
    assert said[0] == said[1] and said[0][1] == "A cat."


def test_a_store_without_conditional_writes_is_refused_before_any_work(cli, model, scenes):
    done = cli("memory", "build", "gs://bucket/bank", "--model", model.source, "--data", scenes.location)
    assert done.code == 2 and "can be read but not written" in done.err


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("abfss://box@account.dfs.core.windows.net/pets", "does not support Azure storage"),
        ("az://box/pets", "does not support Azure storage"),
        ("hdfs://localhost:8020/pets", "does not support HDFS"),
    ],
)
def test_a_store_with_no_client_is_refused_by_name(uri, message, cli, model, scenes, tmp_path):
    with pytest.raises(InputError, match=message):
        import_dataset(f"{uri}/captions.csv", tmp_path)
    for command in (
        ["memory", "build", uri, "--model", model.source, "--data", scenes.location],
        ["train", "scenes", f"out={uri}"],
        ["caption", uri, "--model", model.source],
    ):
        refused = cli(*command)
        assert refused.code == 2 and message in refused.err


def test_an_unknown_scheme_is_refused():
    with pytest.raises(InputError, match="cannot open s4://bucket: give a path, or a URI that starts with s3://"):
        Location("s4://bucket/a.csv").read_bytes()


def test_an_outage_of_googles_storage_is_not_taken_for_damage(s3_proxy, monkeypatch):
    s3_proxy.intercept = lambda request: s3_error(503, "Unavailable")
    address = s3_proxy.url.removeprefix("http://")
    google = GcsFileSystem(
        anonymous=True, scheme="http", endpoint_override=address, retry_time_limit=timedelta(milliseconds=10)
    )
    monkeypatch.setattr(storage, "_file_system", lambda *_: google)
    with pytest.raises(StorageError, match="Google Cloud Storage is not answering for gs://bucket/table"):
        Location("gs://bucket/table").read_table()


def test_a_missing_bucket_is_named(bucket, tmp_path):
    with pytest.raises(InputError, match=r"s3://no-such-bucket/a\.csv does not exist"):
        import_dataset("s3://no-such-bucket/a.csv", tmp_path)
