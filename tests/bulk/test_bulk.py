"""`memcap caption --out`, through the command."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import filelock
import pyarrow.parquet as pq
import pytest
from PIL import Image

from memcap_ray import Captioner, InputError
from memcap_ray.bulk import files as bulk_files
from memcap_ray.bulk import job as captioning
from memcap_ray.bulk.journal import Journal
from memcap_ray.cluster import pool
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.retrieval.datastore import LocalDatastore


@pytest.fixture
def job(scenes, model, bank, cli, tmp_path):
    """Twenty images at three depths, a bank of their own, and the command over them."""
    folder, images = tmp_path / "photos", []
    for number, example in zip(range(20), scenes.examples(), strict=False):
        file = folder / ("", "b", "b/été 2")[number % 3] / f"{number:02}.{'PNG' if number % 2 else 'png'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        images.append(str(shutil.copy(example.image, file)))
    memory = shutil.copytree(bank.path, tmp_path / "memory")

    def run(out, *flags, paths=(folder,)):
        result = cli("caption", *paths, "--memory", memory, "--out", tmp_path / out, "--json", *flags)
        result.summary = json.loads(result.out) if result.out else None
        return result

    captioner = Captioner.load(model.source, memory)
    return SimpleNamespace(folder=folder, images=sorted(images), memory=memory, run=run, captioner=captioner)


def read(file):
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    with file.open(encoding="utf-8-sig", newline="") as opened:
        return list(csv.DictReader(opened) if file.suffix == ".csv" else map(json.loads, opened))


def captions(file):
    return [(row["image"], row["caption"]) for row in read(file) if row.get("caption")]


def expected(job):
    return list(zip(job.images, job.captioner.caption(job.images), strict=True))


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.csv"])
def test_each_image_gets_the_caption_that_python_gives_or_one_error(job, model, tmp_path, name):
    (job.folder / "empty.jpg").touch()
    (job.folder / "b" / "cut.png").write_bytes(Path(job.images[0]).read_bytes()[:200])
    (job.folder / "broken.jpg").symlink_to("nowhere")
    (job.folder / "b" / "loop").symlink_to(job.folder)
    for other in ("notes.txt", "._00.png"):
        (job.folder / other).write_text("no picture")
    result = job.run(name, paths=[job.folder, job.images[0]])
    assert result.code == 2 and "1 .txt" in result.err
    assert result.summary == {
        "out": str(tmp_path / name),
        "images": 23,
        "captioned": 20,
        "kept": 0,
        "errors": 3,
        "unfamiliar": [],
        "truncated": [],
        "unsure": [],
    }
    rows = read(tmp_path / name)
    assert captions(tmp_path / name) == expected(job)
    failed = {Path(row["image"]).name: row["error"] for row in rows if row.get("error")}
    assert failed.keys() == {"empty.jpg", "cut.png", "broken.jpg"} and "the file is empty" in failed["empty.jpg"]
    assert {(row["model"], int(row["bank_version"])) for row in rows} == {(model.fingerprint, 2)}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_one_error(job, tmp_path):
    shutil.copy(job.images[0], job.folder / os.fsdecode(b"caf\xe9.png"))
    assert job.run("out.jsonl").summary["captioned"] == 20
    assert "is not UTF-8" in read(tmp_path / "out.jsonl")[-1]["error"]


def test_an_image_that_the_encoder_chokes_on_fails_alone(job, model, monkeypatch):
    real = type(model).encode

    def encode(self, images):
        if any(image.height == 1 for image in images):
            raise ValueError("too thin")
        return real(self, images)

    monkeypatch.setattr(type(model), "encode", encode)
    Image.new("RGB", (90, 1)).save(job.folder / "07-thin.png")
    result = job.run("out.jsonl")
    assert (result.summary["captioned"], result.summary["errors"]) == (20, 1) and "too thin" in result.err


def test_evidence_is_what_the_command_prints(job, cli, tmp_path):
    printed = json.loads(cli("caption", job.images[0], "--memory", job.memory, "--evidence", "--json").out)
    for name in ("out.jsonl", "out.parquet"):
        job.run(name, "--evidence", paths=job.images[:1])
    [line], [row] = read(tmp_path / "out.jsonl"), read(tmp_path / "out.parquet")
    assert printed.items() < line.items()
    assert json.loads(row["evidence"])["words"] == printed["words"]


def test_text_that_begins_like_a_formula_stays_text_in_the_csv_alone(job, tmp_path, monkeypatch):
    texts = ['=HYPERLINK("x", "Größe")', "+1 ring", "-2 rings", "@ring", "＝ring", "A ring,\n=of gold"]
    for image, text in zip(job.images, texts, strict=False):
        job.captioner.correct(image, text, id=f"={Path(image).stem}")
    monkeypatch.chdir(tmp_path)
    job.folder.rename("=photos")
    for name in ("out.csv", "out.parquet"):
        job.run(name, paths=["=photos"])
    cells = read(tmp_path / "out.csv")
    assert [row["caption"] for row in cells[:6]] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert (cells[0]["image"], cells[0]["pinned"]) == ("'=photos/00.png", "'=00")
    assert [row["caption"] for row in read(tmp_path / "out.parquet")[:6]] == texts


def test_an_interrupted_job_carries_on(job, tmp_path, monkeypatch):
    def then_stop(*given, record=Journal.record):
        record(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Journal, "record", then_stop)
        assert job.run("out.csv", "--sample", "--seed", "1").code == 130
    assert not (tmp_path / "out.csv").exists()
    summary = job.run("out.csv", "--sample", "--seed", "1").summary
    assert (summary["kept"], summary["captioned"]) == (16, 4)
    alone = [(image, job.captioner.caption(image, sample=True, seed=1)) for image in job.images]
    assert captions(tmp_path / "out.csv") == alone


def test_a_rerun_does_only_what_is_new_changed_or_failed(job, tmp_path):
    mended, changed, gone, other = job.images[:4]
    Path(mended).write_text("no picture")
    assert job.run("out.jsonl").code == 2
    job.images.append(str(job.folder / "new.png"))
    for file in (mended, changed, job.images[-1]):
        shutil.copy(other, file)
    Path(gone).unlink()
    job.images.remove(gone)
    result = job.run("out.jsonl")
    assert (result.code, result.summary["captioned"], result.summary["kept"]) == (0, 3, 17)
    assert captions(tmp_path / "out.jsonl") == expected(job)
    [part] = (tmp_path / "out.jsonl.progress").glob("*.parquet")
    assert pq.read_table(part)["location"].to_pylist().count(gone) == 0
    part.write_text("damaged")
    assert job.run("out.jsonl").summary["captioned"] == 20


def test_results_of_other_settings_are_never_mixed_in_or_lost_unasked(job, imap_model, cli, tmp_path):
    out = tmp_path / "out.csv"
    job.run("out.csv")
    before = out.read_bytes()
    refusals = {
        "beam was 3, is 1": job.run("out.csv", "--beam", "1"),
        "model was": cli("caption", job.folder, "--model", imap_model.source, "--out", out),
        "photos is not given": job.run("out.csv", paths=[job.folder / "b"]),
    }
    job.captioner.correct(job.images[0], "Mended.")
    refusals["bank was version 2"] = job.run("out.csv")
    for message, result in refusals.items():
        assert result.code == 2 and message in result.err and "--overwrite" in result.err
    assert out.read_bytes() == before
    assert job.run("out.csv", "--overwrite").summary["kept"] == 0
    assert captions(out)[0] == (job.images[0], "Mended.")
    assert job.run("out.csv", "--overwrite").summary["kept"] == 20


def test_a_file_that_is_not_as_memcap_left_it_is_kept(job, tmp_path, monkeypatch):
    out, first_image = tmp_path / "out.csv", job.images[:1]
    out.write_text("mine")
    assert "already exists" in job.run("out.csv", paths=first_image).err
    assert out.read_text() == "mine" and not (tmp_path / "out.csv.progress").exists()
    assert job.run("out.csv", "--overwrite", paths=first_image).code == 0
    out.write_text("my edits")
    assert "has been edited" in job.run("out.csv", paths=first_image).err

    def saved_meanwhile(*given):
        out.write_text("my later edits")
        return bulk_files.caption_files(*given)

    monkeypatch.setattr(captioning, "caption_files", saved_meanwhile)
    assert "changed while the job ran" in job.run("out.csv", "--overwrite").err
    assert out.read_text() == "my later edits"
    out.unlink()
    assert job.run("out.csv").summary["kept"] == 20


def test_two_jobs_do_not_share_an_output(job, tmp_path):
    with filelock.FileLock(tmp_path / "out.csv.progress" / ".lock"):
        assert "another job is writing" in job.run("out.csv").err


def test_ray_data_gives_the_same_file_from_the_version_at_the_start(job, ray_cluster, tmp_path, monkeypatch):
    (job.folder / "empty.jpg").touch()
    job.run("here.csv")

    def edited_meanwhile(*given, real=pool.run_on_pool, **options):
        job.captioner.correct(job.images[0], "Too late.")
        return real(*given, **options)

    monkeypatch.setattr(pool, "run_on_pool", edited_meanwhile)
    monkeypatch.setattr(captioning, "SPREAD_FROM_IMAGES", 1)
    monkeypatch.setattr("memcap_ray.memory.bank.manifest.HUGE_FROM", 1)  # so the workers share shard actors
    monkeypatch.setattr(pool, "ACTORS_PER_NODE", 1)  # each takes seconds to start
    said = job.run("there.csv").err
    assert "batches of work: 2" in said and "2 shards in actors" in said
    assert (tmp_path / "there.csv").read_bytes() == (tmp_path / "here.csv").read_bytes()


def test_ray_data_calls_an_endpoint_and_the_driver_adds_up_its_use(
    job, ray_cluster, endpoint, files, tmp_path, monkeypatch
):
    on_each_node = {"OPENAI_BASE_URL": endpoint.address, "MEMCAP_CACHE_DIR": str(tmp_path / "cache")}
    monkeypatch.setattr(pool, "TORCH_WORKER", {"env_vars": pool.TORCH_WORKER["env_vars"] | on_each_node})
    monkeypatch.setattr(captioning, "SPREAD_FROM_IMAGES", 1)
    done = job.run("out.csv", "--model", "openai:seer", paths=files)
    assert done.code == 0 and "Ray Data" in done.err, done.err
    assert "1,200 prompt and 120 completion tokens in 12 requests" in done.err
    assert all("similar images" in request.text for request in endpoint.requests)
    assert [text for _, text in captions(tmp_path / "out.csv")] == ["A red ring."] * 12


def test_no_job_opens_a_huge_bank_in_its_own_process(job, ray_cluster, cli, scenes, tmp_path, monkeypatch):
    scoring = "evaluate", "--memory", job.memory, "--data", scenes.location, "--no-meteor", "--json", "--out", tmp_path
    wanted, scores = expected(job), json.loads(cli(*scoring).out)
    monkeypatch.setattr("memcap_ray.memory.bank.manifest.HUGE_FROM", 1)
    monkeypatch.setattr("memcap_ray.memory.retrieval.datastore.Shard", None)
    assert job.run("out.csv").code == 0 and captions(tmp_path / "out.csv") == wanted
    assert json.loads(cli(*scoring).out) == scores


def test_waves_cover_every_image_once(job, tmp_path, monkeypatch):
    monkeypatch.setattr(captioning, "WAVE_BATCHES", 2)
    monkeypatch.setattr(captioning, "BATCH_IMAGES", (3, 3))
    assert job.run("out.csv").summary["captioned"] == 20
    assert captions(tmp_path / "out.csv") == expected(job)


def test_a_worker_that_starts_after_a_removal_refuses(job, model, scenes):
    bank = Bank(job.memory)
    settings = captioning._settings(model, bank, {}, False, {})
    job.captioner.remove(next(scenes.examples("train")).id)
    with pytest.raises(InputError, match="changed while the job ran"):
        captioning._Worker(model.source, "auto", bank.location, LocalDatastore, settings, set(), "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{image} --out {tmp}/out.ods", "a .parquet, .jsonl, .csv or .xlsx file"),
        ("{image} --out {tmp}/out.csv --evidence", "write .jsonl or .parquet"),
        ("{image} --out {tmp}/folder.csv", "is a folder"),
        ("{image} --overwrite", "add --out"),
        ("{image} --prompt Describe", "--prompt is for an hf: or openai: model"),
        ("id --data {tmp} --out {tmp}/out.csv", "--out and --format are for image files"),
        ("{tmp}/fotos --out {tmp}/out.csv", "fotos does not exist"),
        ("{tmp}/folder.csv --out {tmp}/out.csv", "has no images"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, model, scenes, tmp_path, arguments, message):
    (tmp_path / "folder.csv").mkdir()
    words = [word.format(tmp=tmp_path, image=next(scenes.examples()).image) for word in arguments.split()]
    result = cli("caption", *words, "--model", model.source)
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1) and message in result.err
    assert [file.name for file in tmp_path.iterdir()] == ["folder.csv"]
