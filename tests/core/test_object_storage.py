"""Datasets, images, features, models and banks on S3, against a mock server on this machine's loopback."""

import http.client
import logging
from pathlib import Path

import numpy as np
import pytest
from pyarrow.fs import FileSelector

from memcap_ray import Captioner, InputError
from memcap_ray.core.storage import Location
from memcap_ray.data.dataset import Dataset
from memcap_ray.data.importer import import_dataset
from memcap_ray.encoders.store import FeatureStore
from tests import support


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    # With all of these set, the AWS SDK has nothing to look up: no metadata address, and no bucket's region.
    settings = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        host, port = server.get_host_and_port()
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            patch.setenv(name, f"http://{host}:{port}")
        connection = http.client.HTTPConnection(host, port)
        connection.request("PUT", "/memcap-test")
        assert connection.getresponse().status == 200
        connection.close()
        yield Location("s3://memcap-test")
        server.stop()


def upload(folder, to):
    for name in Location(folder).walk():
        (to / name).write_bytes((Location(folder) / name).read_bytes())
    return to


def test_a_failed_write_leaves_the_old_object_and_nothing_else(bucket):
    file = bucket / "atomic/é 1.txt"
    file.write_text("old")
    with pytest.raises(RuntimeError), file.publish() as draft:
        draft.write(b"half")
        raise RuntimeError
    fs, path = file.parent.resolve()
    listed = fs.get_file_info(FileSelector(path))
    assert [one.base_name for one in listed] == ["é 1.txt"] and file.read_bytes() == b"old"


def test_import_features_and_training_give_what_they_do_on_a_disk(bucket, scenes, tmp_path):
    source, lines = tmp_path / "pets", ["image,caption,split\n", "../photos/gone.png,A ghost.,val\n"]
    for number, one in enumerate(scenes.sample("train", 6)):
        Location(source / f"photos/猫 {number}.PNG").write_bytes(Path(one.image).read_bytes())
        lines.append(f'../photos/猫 {number}.png,"{one.captions[0]}",{"train" if number > 1 else "val"}\n')
    Location(source / "tables/captions.csv").write_text("".join(lines))

    def stages(source, out):
        dataset = import_dataset(source / "tables", out / "dataset", name="pets")
        fingerprint = support.store_features(dataset).fingerprint
        features = FeatureStore(Dataset(dataset.location), fingerprint).read([one.hash for one in dataset.examples()])
        model = support.train_here(dataset, out, "train.epochs=1")
        assert b"gone.png does not exist" in (out / "dataset/skipped.jsonl").read_bytes()
        return dataset.manifest, np.stack([one.vectors_MD for one in features]).tobytes(), model.fingerprint

    assert stages(upload(source, bucket / "pets"), bucket / "run") == stages(
        Location(source), Location(tmp_path / "run")
    )


def test_a_bank_there_is_read_and_never_edited(bucket, model, bank, scenes, cli):
    there, remote_model = upload(bank, bucket / "bank"), upload(model.source, bucket / "model")
    image, before = next(scenes.examples("test")).image, there.walk()
    (bucket / "a.png").write_bytes(Path(image).read_bytes())
    remote = Captioner.load(str(remote_model), str(there))
    local = Captioner.load(model.source, bank)
    assert remote.explain(str(bucket / "a.png")) == local.explain(image)

    model_and = ["--model", remote_model]
    for edit in (
        ["correct", there, *model_and, "--image", image, "--caption", "A cat."],
        ["add", there, *model_and, "--data", scenes.location, "--split", "val"],
        ["build", bucket / "new", *model_and, "--data", scenes.location],
        ["remove", there, next(scenes.examples("train")).id],
        ["compact", there],
    ):
        done = cli("memory", *edit)
        assert done.code == 2 and "is in object storage" in done.err, edit
    assert there.walk() == before and cli("memory", "verify", there).code == 0


def test_a_missing_bucket_is_named(bucket, tmp_path):
    with pytest.raises(InputError, match=r"s3://no-such-bucket/a\.csv does not exist"):
        import_dataset("s3://no-such-bucket/a.csv", tmp_path)
