import io
import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from random import Random

import pytest
from PIL import Image

from memcap_ray import Captioner, InputError
from memcap_ray.data.images import load_image
from memcap_ray.memory.bank import adding
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory, MemoryReader
from memcap_ray.memory.settings import KeyRecipe
from memcap_ray.methods.mixture import Mixing
from tests.support import copy_of, make_bank


def test_files_bytes_pictures_stored_features_and_the_command_agree(model, bank, scenes, files, cli):
    captioner = Captioner.load(model.location, bank)
    captions = captioner.caption(files)
    assert len(set(captions)) > len(files) / 2
    with open(files[0], "rb") as file:  # noqa: PTH123
        assert captioner.caption(file.read()) == captioner.caption(Image.open(files[0])) == captions[0]
    ids = [example.id for example in scenes.examples("test")]
    assert [explained.caption for explained in captioner.explain_ids(scenes.location, ids)] == captions
    assert [explained.caption for explained in captioner.explain_ids(scenes.location, ids[0])] == captions[:1]
    printed = cli("caption", *files, "--model", model.location, "--memory", bank, "--json").out.splitlines()
    assert list(map(json.loads, printed)) == [
        {"image": file, "caption": text, "confidence": explained.confidence, "unfamiliar": False, "truncated": False}
        for file, text, explained in zip(files, captions, captioner.explain(files), strict=True)
    ]


def test_captioning_imports_neither_ray_nor_training(model, bank, files):
    program = (
        "import sys, memcap_ray; assert 'torch' not in sys.modules; import memcap_ray.cli.main;"
        "assert not {'torch', 'pyarrow'} & set(sys.modules);"
        "print(memcap_ray.Captioner.load(*sys.argv[1:3]).caption(sys.argv[3]));"
        "assert not {'ray', 'mlflow', 'memcap_ray.training'} & set(sys.modules)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program, str(model.location), str(bank), files[0]], text=True
    )
    assert printed.strip() == Captioner.load(model.location, bank).caption(files[0])


@pytest.mark.parametrize("key", ["context", "image_aware"])
def test_new_words_are_said_as_spelt_and_the_caption_carries_on(model, files, tmp_path, key):
    bank = make_bank(
        model, tmp_path / "bank", key=KeyRecipe(kind=key), mixing=Mixing(k=4, temperature=0.01, weight=0.99)
    )
    captioner = Captioner.load(model.location, bank)
    texts = [
        "A runway at the top.",
        "The AB-1234 is a 3.5 mm ring.",
        "A square of Größe XL, at the left.",
        "A LARGE ring.",
    ]
    assert captioner.add(files[:4], texts).added == 4
    copies = [copy_of(file, 1, 98) for file in files[:4]]
    assert captioner.caption(copies) == texts
    runway = captioner.explain(copies[0]).words[1]
    assert (runway.word, runway.tokens[0].p_model) == ("runway", 0)
    assert captioner.add(files[:4], texts).unchanged == 4


def test_a_correction_takes_on_copies_leaves_the_rest_and_can_be_withdrawn(model, own_bank, files):
    captioner, other_reader = Captioner.load(model.location, own_bank), Captioner.load(model.location, own_bank)
    before, text = captioner.caption(files), "part AB-1234  (3.5 mm) <b>Größe</b>!"
    correction = captioner.correct(files[0], text)
    assert (correction.before, correction.after) == (before[0], text)
    assert other_reader.caption([files[0], copy_of(files[0], 0.7, 80), copy_of(files[0], 2, 60)]) == [text] * 3
    assert other_reader.caption(files[1:]) == before[1:]
    explained = captioner.explain(files[0])
    assert explained.pinned.id == correction.id
    assert {neighbour.image_id for word in explained.words for neighbour in word.tokens[0].neighbours} == {
        correction.id
    }

    assert captioner.correct(Image.open(files[0]).convert("RGBA"), "Second thoughts.").id == correction.id
    assert other_reader.caption(files[0]) == "Second thoughts."
    assert captioner.remove(correction.id).images[0].trained_on is False
    assert other_reader.caption(files) == before


def test_one_correction_never_replaces_another_unasked(model, own_bank, files):
    captioner, copy = Captioner.load(model.location, own_bank), copy_of(files[0], 0.7, 80)
    captioner.correct(files[0], "First.", id="fix")
    with pytest.raises(InputError, match="belongs to another image's correction"):
        captioner.correct(files[1], "Second.", id="fix")
    second = captioner.correct(copy, "Of the copy.", exact=True)
    assert (second.overlaps, captioner.caption([files[0], copy])) == ("fix", ["First.", "Of the copy."])
    captioner.remove(second.id)
    assert captioner.correct(copy, "Of both.").id == "fix"
    assert captioner.caption([files[0], copy]) == ["Of both."] * 2


@pytest.mark.parametrize(
    ("second_image", "second_id", "refusal"),
    [(1, "fix", "belongs to another image's correction"), (0, "other", "already has the correction 'fix'")],
)
def test_a_correction_is_checked_against_one_that_overtakes_it(
    model, own_bank, files, second_image, second_id, refusal
):
    def overtaken(*arguments):
        Captioner.load(model.location, own_bank).correct(files[0], "First.", id="fix")
        return adding.add(*arguments)

    captioner = Captioner(model, MemoryReader.open(model, own_bank), add=overtaken)
    with pytest.raises(InputError, match=refusal):
        captioner.correct(files[second_image], "Second.", id=second_id)
    assert [(image.id, image.captions) for image in Bank(own_bank).images() if image.kind.is_correction] == [
        ("fix", ["First."])
    ]


def make_edit(captioner, files, kind, image, id, text):
    """The version that acknowledged the edit and what it answered, or None for a refusal."""
    try:
        if kind == "correct":
            done = captioner.correct(files[image], text, id)
            return done.bank_version, done.id, done.overlaps
        if kind == "add":
            done = captioner.add([files[image]], [text], [id])
            return None if done.skipped else (done.version, done.added, done.replaced)
        done = captioner.remove(id)
        return done.version, {(image.id, image.hash) for image in done.images}
    except InputError:
        return None


def make_edits_in_threads(model, bank, files, edits, start):
    captioner = Captioner.load(model, bank)
    start.wait(120)
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda edit: make_edit(captioner, files, *edit), edits))


def test_edits_from_threads_and_processes_equal_the_same_edits_one_at_a_time(model, bank, own_bank, files, tmp_path):
    random, edits = Random(0), []
    for number in range(48):
        kind = "correct" if number < 6 else random.choice(["correct", "correct", "add", "remove"])
        ids = {"correct": ["c1", "c2", "c3", None], "add": ["a1", "a2"], "remove": ["c1", "c2", "c3", "a1"]}[kind]
        edits.append((kind, random.randrange(4), random.choice(ids), f"Edit {number}."))
    ours, theirs, spawn = edits[::2], edits[1::2], multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(1, spawn) as pool:
        start = manager.Barrier(2)
        elsewhere = pool.submit(make_edits_in_threads, model.source, own_bank, files, theirs, start)
        answers = make_edits_in_threads(model.source, own_bank, files, ours, start) + elsewhere.result()

    acknowledged = [(answer, edit) for answer, edit in zip(answers, ours + theirs, strict=True) if answer]
    acknowledged.sort(key=lambda pair: pair[0][0])
    assert {edit[0] for _, edit in acknowledged} == {"add", "correct", "remove"} and None in answers
    serial_bank = shutil.copytree(bank.path, tmp_path / "serial")
    serial = Captioner.load(model.source, serial_bank)
    assert [(make_edit(serial, files, *edit), edit) for _, edit in acknowledged] == acknowledged

    def contents(folder):
        return {(image.source, image.id): (image.hash, image.captions, image.kind) for image in Bank(folder).images()}

    assert contents(own_bank) == contents(serial_bank)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_correction_made_at_full_size_hits_the_halved_image(model, own_bank, files, monkeypatch, format):
    captioner, data = Captioner.load(model.location, own_bank), io.BytesIO()
    Image.open(files[0]).resize((901, 901)).save(data, format)
    captioner.correct(data.getvalue(), "At full size.", id="huge")
    monkeypatch.setattr("memcap_ray.data.images.HALVED_ABOVE", 500_000)
    assert captioner.caption([data.getvalue(), Image.open(data)]) == ["At full size."] * 2
    assert captioner.correct(data.getvalue(), "Again.").id == "huge"


def test_a_lookalike_with_the_same_vector_but_other_pixels_is_not_pinned(model, own_bank, files):
    Captioner.load(model.location, own_bank).correct(files[0], "Mine.")
    memory, [same, other] = Memory.of(model, Bank(own_bank)), model.encode([load_image(file) for file in files[:2]])
    images = [replace(same, source=files[0]), replace(same, source=files[1]), replace(other, source=files[1]), same]
    assert [match is not None for match in memory.corrections(images)] == [True, False, False, False]


def test_a_removed_image_leaves_the_evidence_at_once(model, own_bank, scenes):
    captioner, example = Captioner.load(model.location, own_bank), next(scenes.examples("train"))

    def cited():
        words = captioner.explain(copy_of(example.image, 1, 95)).words
        return [{neighbour.image_id for neighbour in word.tokens[0].neighbours} for word in words]

    assert example.id in cited()[0]
    assert captioner.remove(image=example.image).images[0].trained_on is True
    assert all(ids and example.id not in ids for ids in cited())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda captioner, file: captioner.caption(file, beams=2), "did you mean 'beam'"),
        (lambda captioner, file: captioner.caption([file, 3]), "not int"),
        (lambda captioner, file: captioner.caption(io.BytesIO(b"a\nb")), "not BytesIO"),
        (lambda captioner, file: captioner.caption(b"text"), "not an image"),
        (lambda captioner, file: captioner.correct(file, " ... "), "at least one word"),
        (lambda captioner, file: captioner.correct(file, "a " * 9999), "at most 5,000 characters"),
        (lambda captioner, file: captioner.add([file], ["One.", "Two."]), "same length"),
        (lambda captioner, file: captioner.correct(file, "caf\udce9"), "not a character"),
        (lambda captioner, file: captioner.remove([6]), "no image with id '6'"),
        (lambda captioner, file: captioner.remove("nobody"), "no image with id 'nobody'"),
    ],
)
def test_bad_input_is_named(model, own_bank, files, call, message):
    with pytest.raises(InputError, match=message):
        call(Captioner.load(model.location, own_bank), files[0])
