"""Edits, thumbnails and redaction, over a real bank that is searched in this process."""

import asyncio
import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from memcap_ray import Captioner
from memcap_ray.building.encoding import provenance_of
from memcap_ray.core.storage import Location
from memcap_ray.data.images import load_image
from memcap_ray.memory.bank import adding, commits, edits
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.bank.transaction import Merge
from memcap_ray.memory.keys import read_captions
from memcap_ray.memory.retrieval.datastore import Shard
from memcap_ray.memory.settings import Consensus, KeyRecipe
from memcap_ray.methods.mixture import Mixing
from memcap_ray.models.store import Model
from memcap_ray.serving import editing, uploads
from memcap_ray.serving.chat import ChatRequest
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine
from memcap_ray.serving.routes import create_api
from memcap_ray.serving.schemas import CaptionOptions, Example, Fixes, Rollback, WhichRecords, WhichSource
from memcap_ray.serving.tokens import BankTokens
from tests import support
from tests.serving.walk import chat_about

EXAMPLES = "/v1/memory/examples"
KEY = {"Authorization": "Bearer right"}


@pytest.fixture
def folder(bank, tmp_path):
    return shutil.copytree(bank.path, tmp_path / "memory")


@pytest.fixture
def http(client_of, model, folder):
    return client_of("right", model=model.source, memory=str(folder))


def store(http, photo, headers=KEY, **fields):
    return http.post(EXAMPLES, files={"image": photo.read_bytes()}, data=fields, headers=headers)


def caption(http, photo, **options):
    return http.post("/v1/caption", content=photo.read_bytes(), params=options).json()


def test_http_edits_are_pythons_edits(http, model, bank, folder, photos, tmp_path):
    local = Captioner.load(model.source, shutil.copytree(bank.path, tmp_path / "other"))

    def assert_same(answer):
        assert (answer["model"], answer["bank_version"]) == (model.fingerprint, Bank(folder).version)
        restarted = Captioner.load(model.source, folder)
        for photo in photos[:3]:
            expected = local.explain(photo).to_dict()
            assert restarted.explain(photo).to_dict() == expected
            assert caption(http, photo, evidence=True).items() >= expected.items()

    added = store(http, photos[0], caption="A quokka").json()
    local.add([photos[0]], ["A quokka"])
    assert_same(added)
    assert set(added) == {"id", "source", "model", "bank_version"} and Bank(folder).image(added["source"], added["id"])
    assert store(http, photos[0], caption="A quokka").json() == added

    text = "A <b>zeppelin</b> über Köln"
    corrected, expected = (
        store(http, photos[1], caption=text, id="a/b", pin=True).json(),
        local.correct(photos[1], text, "a/b"),
    )
    assert_same(corrected)
    assert (corrected["id"], corrected["before"], corrected["after"]) == ("a/b", expected.before, text)
    alone = caption(http, photos[1], memory=False)
    assert (alone["caption"], alone["bank_version"]) == (Captioner.load(model.source).caption(photos[1]), None)

    removed = http.delete(f"{EXAMPLES}/a/b", headers=KEY).json()
    local.remove("a/b")
    assert_same(removed)
    assert removed["removed"] == [{"source": "corrections", "id": "a/b", "trained_on": False, "twins": []}]
    assert http.delete(f"{EXAMPLES}/a/b", headers=KEY).status_code == 404


def test_edits_need_the_token_and_are_off_without_one(http, client_of, model, folder, photos):
    version, held = Bank(folder).version, next(Bank(folder).images()).id
    closed = client_of(model=model.source, memory=str(folder))
    wrong = [{"Authorization": value} for value in ("", "Bearer wrong", "Bearer ", "Basic right", "Bearer é".encode())]
    for client, headers, status in [
        *((http, bad_headers, 401) for bad_headers in wrong),
        (closed, KEY, 403),
        (closed, {}, 403),
    ]:
        assert store(client, photos[0], headers, caption="No").status_code == status
        assert client.delete(f"{EXAMPLES}/{held}", headers=headers).status_code == status
    assert Bank(folder).version == version
    assert [client.get("/v1/memory").json()["editable"] for client in (http, closed)] == [True, False]


def test_a_bad_edit_gets_one_message_and_changes_nothing(http, folder, photos, tmp_path):
    version, cut = Bank(folder).version, tmp_path / "cut.png"
    cut.write_bytes(photos[0].read_bytes()[:300])
    image = {"image": photos[0].read_bytes()}
    for response, message in [
        (store(http, photos[0]), "'caption': field required"),
        (store(http, photos[0], caption="..."), "at least one word"),
        (store(http, photos[0], caption="a " * 2501), "at most 5000 characters"),
        (store(http, photos[0], caption=["a", "b"]), "'caption' more than once"),
        (store(http, photos[0], caption="a", id="a\0"), "an id cannot hold"),
        (store(http, photos[0], caption="a", id="a\nb"), "cannot be part of a URL"),
        (store(http, photos[0], caption="a", id="a/../b"), "cannot be part of a URL"),
        (store(http, photos[0], caption="a", pin="perhaps"), "'pin': input should be a valid boolean"),
        (store(http, photos[0], caption="a", pinned="true"), "unknown form field 'pinned'"),
        (store(http, cut, caption="a"), "cannot read"),
        (http.post(EXAMPLES, json={"image": str(photos[0]), "caption": "a"}, headers=KEY), "not a multipart form"),
        (http.post(f"{EXAMPLES}?pin=true", files=image, data={"caption": "a"}, headers=KEY), "form fields only"),
    ]:
        assert response.status_code == 400 and message in response.json()["error"]
    assert http.delete(f"{EXAMPLES}/1?sourc=a", headers=KEY).status_code == 422
    assert Bank(folder).version == version


@pytest.mark.parametrize(
    "options",
    [
        {"prefix": "a b c d e f", "max_tokens": 3},
        {"require": ["one two", "three four"], "max_tokens": 2},
        {"prefix": "red", "ban": "red"},
        {"prefix": "\0"},
        {"require": list("abcdefghi")},
    ],
)
def test_options_that_cannot_be_met_are_the_clients_error(http, photos, options):
    assert http.post("/v1/caption", content=photos[0].read_bytes(), params=options).status_code in (400, 422)


ODD_TEXT = st.sampled_from(["", " ", "0", "-1", "2", "true", "nan", "1e999", "9" * 30, "\0", "é", "a b c", "..", "'"])
ODD_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | ODD_TEXT,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(list(CaptionOptions.model_fields)), inner)
    ),
    max_leaves=3,
)


def test_no_odd_value_is_taken_for_the_servers_fault(http, photos):
    image = photos[0].read_bytes()
    forms = {EXAMPLES: Example, "/v1/memory/corrections": Fixes}
    queries = {("POST", "/v1/caption"): CaptionOptions, ("GET", EXAMPLES): WhichRecords}
    queries |= {("POST", "/v1/memory/rollback"): Rollback, ("DELETE", f"{EXAMPLES}/a"): WhichSource}

    def fields_of(schema, values=ODD_TEXT):
        return st.dictionaries(st.sampled_from(list(schema.model_fields)), values, min_size=1, max_size=2)

    @settings(max_examples=25)
    @given(st.data())
    def check(data):
        chat = {"messages": chat_about(photos[0])} | data.draw(fields_of(ChatRequest, ODD_JSON))
        responses = [http.post("/v1/chat/completions", json=chat)]
        for (method, path), schema in queries.items():
            responses.append(http.request(method, path, params=data.draw(fields_of(schema)), content=image))
        for path, schema in forms.items():
            form = {"caption": "A ring"} | data.draw(fields_of(schema))
            responses.append(http.post(path, files={"image": image}, data=form))
        assert [response.url for response in responses if response.is_server_error] == []

    check()


def test_what_was_not_stored_is_never_acknowledged(http, folder, photos):
    assert store(http, photos[0], caption="First", id="x").status_code == 200
    taken = store(http, photos[1], caption="Second", id="x")
    assert taken.status_code == 409 and "replace=true" in taken.json()["error"]

    assert store(http, photos[2], caption="Third", id="x", pin=True).status_code == 200
    assert (
        http.delete(f"{EXAMPLES}/x", headers=KEY).status_code == http.get(f"{EXAMPLES}/x/thumbnail").status_code == 409
    )
    assert http.delete(f"{EXAMPLES}/x?source=examples", headers=KEY).status_code == 200
    assert store(http, photos[0], caption="First", id="x").status_code == 409
    assert store(http, photos[0], caption="First", id="x", replace=True).status_code == 200
    assert [Bank(folder).image(source, "x").captions for source in ("examples", "corrections")] == [
        ["First"],
        ["Third"],
    ]


def test_another_writer_is_a_503_and_captions_go_on(http, folder, photos, monkeypatch):
    monkeypatch.setattr(editing, "WRITER_SECONDS", 0.05)
    held = next(Bank(folder).images()).id
    with commits.writing(Location(folder)):
        for response in store(http, photos[0], caption="Later"), http.delete(f"{EXAMPLES}/{held}", headers=KEY):
            assert response.status_code == 503 and response.headers["retry-after"]
            assert "another writer has held" in response.json()["error"]
        assert caption(http, photos[0])["caption"]
    assert store(http, photos[0], caption="Later").status_code == 200


@pytest.mark.parametrize(("bound", "value"), [("MAX_UPLOADS", 100), ("MAX_UPLOAD_BYTES", 100 * 2**16)])
def test_stalled_uploads_hold_no_place_and_the_longest_silent_is_dropped(
    model, folder, photos, monkeypatch, bound, value
):
    monkeypatch.setattr(uploads, bound, value)
    engine, photo = Engine(ServeConfig(model=model.source, memory=str(folder))), photos[0].read_bytes()

    async def submit(job):
        return engine.caption([job])[0]

    async def scenario():
        transport, silent = (
            httpx.ASGITransport(create_api(engine, submit, {"default": BankTokens("right")})),
            asyncio.Queue(),
        )

        async def half():
            yield bytes(2**16)
            silent.put_nowait(None)
            await asyncio.Event().wait()

        async with httpx.AsyncClient(transport=transport, base_url="http://a", headers=KEY) as http:
            stalled, form = [], {"content-type": "multipart/form-data; boundary=b"}
            for route in [EXAMPLES] * 25 + ["/v1/caption"] * 75:
                stalled.append(asyncio.create_task(http.post(route, content=half(), headers=form)))
                await silent.get()
            assert not any(upload.done() for upload in stalled)
            assert (await http.post("/v1/caption", content=photo)).status_code == 200
            assert (await http.post(EXAMPLES, files={"image": photo}, data={"caption": "A"})).status_code == 200
            dropped = await stalled[0]
            assert dropped.status_code == 503 and "unfinished uploads" in dropped.text
            assert not any(upload.done() for upload in stalled[1:])
            for upload in stalled:
                upload.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))


@contextmanager
def paused(monkeypatch, owner, name, work):
    """The block runs while `work`, in another thread, is about to call this function. It gets the work's future."""
    function, reached, go = getattr(owner, name), threading.Event(), threading.Event()

    def wait_first(*arguments, **options):
        reached.set()
        assert go.wait(60), "the block waited for the paused work"
        return function(*arguments, **options)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, wait_first)
        future = pool.submit(work)
        try:
            assert reached.wait(60)
            yield future
        finally:
            go.set()


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("stage", [(Merge, "__call__"), (Shard, "__init__")], ids=["merge", "load"])
def test_captions_wait_neither_for_an_edits_merge_nor_for_its_loading(http, photos, monkeypatch, stage, pin):
    before = caption(http, photos[0])
    with paused(monkeypatch, *stage, lambda: store(http, photos[0], caption="A quokka", pin=pin)) as edit:
        assert caption(http, photos[0]) == before and http.get("/healthz").is_success and not edit.done()
    assert caption(http, photos[0])["bank_version"] == edit.result().json()["bank_version"] > before["bank_version"]


def test_another_writers_version_is_not_taken_for_an_edit_that_wrote_nothing(http, model, folder, photos, monkeypatch):
    store(http, photos[0], caption="A quokka")
    add, seen = adding.add, []

    def overtaken(*arguments):
        unchanged = add(*arguments)
        Captioner.load(model.source, folder).correct(photos[1], "From elsewhere")
        seen.append(pool.submit(caption, http, photos[1]))
        wait(seen, 0.2)
        return unchanged

    monkeypatch.setattr(adding, "add", overtaken)
    with ThreadPoolExecutor(1) as pool:
        assert store(http, photos[0], caption="A quokka").is_success
    assert seen[0].result()["caption"] == "From elsewhere"


def test_captions_do_not_wait_to_load_a_compaction_and_do_see_what_came_with_it(http, folder, photos, monkeypatch):
    store(http, photos[0], caption="Mine", id="mine", pin=True)
    before, version = caption(http, photos[1], evidence=True), edits.compact(folder).version
    with paused(monkeypatch, Shard, "__init__", lambda: http.get("/v1/memory")):
        assert caption(http, photos[1], evidence=True) == before | {"bank_version": version}
    edits.remove(folder, ["mine"])
    edits.compact(folder)
    assert "pinned" not in caption(http, photos[0])


def test_a_thumbnail_is_of_the_very_image_that_was_added(http, model, folder, photos, tmp_path):
    def thumbnail(image_id):
        return http.get(f"{EXAMPLES}/{image_id}/thumbnail")

    large, file = tmp_path / "large.jpg", Path(shutil.copy(photos[1], tmp_path / "file.png"))
    Image.open(photos[0]).resize((1024, 512)).save(large, comment="private", quality=95)
    store(http, large, caption="Kept pixels", id="a/thumbnail")
    Captioner.load(model.source, folder).add([file], ["A recorded file"], ["file"])
    for image_id, photo, size in ("a/thumbnail", large, (256, 128)), ("file", file, Image.open(file).size):
        response = thumbnail(image_id)
        shown, wanted = Image.open(io.BytesIO(response.content)), Image.open(photo).resize(size)
        assert (shown.format, shown.size) == ("JPEG", size) and b"private" not in response.content
        assert np.abs(np.asarray(shown, float) - np.asarray(wanted.convert("RGB"))).mean() < 8

    shutil.copy(photos[2], file)
    edits.remove(folder, ["a/thumbnail"])
    assert [thumbnail(id).status_code for id in ("file", "a/thumbnail", "absent", file)] == [404] * 4
    file.unlink()
    assert thumbnail("file").status_code == http.get(f"{EXAMPLES}/file/thumbnail?source=other").status_code == 404


def test_redaction_keeps_the_numbers_and_nothing_of_other_records(http, client_of, model, folder, photos, scenes):
    discreet = client_of("right", model=model.source, memory=str(folder), redact=True)
    edits.set_method(folder, Mixing(k=8, weight=0.5, consensus=Consensus()))
    store(http, photos[1], caption="Pinned", id="patient-7", pin=True)
    held = next(scenes.examples("train"))

    shown, hidden = caption(http, photos[0], evidence=True), caption(discreet, photos[0], evidence=True)
    assert shown.pop("consensus")["voters"]
    for word in shown["words"] + shown["ends"]:
        assert word["tokens"][0]["neighbours"]
        word["tokens"][0]["neighbours"] = []
    assert hidden == shown
    assert caption(discreet, photos[0], max_tokens=2)["truncated"] and not hidden["truncated"]

    responses = [
        discreet.post("/v1/caption?evidence=true", content=photos[1].read_bytes()),
        discreet.get("/v1/memory"),
        discreet.get(f"{EXAMPLES}/{held.id}/thumbnail"),
        store(discreet, photos[1], caption="Another", id="mine", pin=True),
        store(discreet, photos[1], caption="Another", pin=True),
        store(discreet, Path(held.image), caption="A twin", id="twin", pin=True),
        discreet.delete(f"{EXAMPLES}/twin", headers=KEY),
    ]
    assert [response.status_code for response in responses] == [200, 200, 404, 409, 200, 200, 200]
    assert responses[0].json()["pinned"]["id"] is None and responses[1].json()["redacted"]
    assert not [image.id for image in Bank(folder).images() if any(image.id in response.text for response in responses)]


def correct_all(http, photos, captions, **fields):
    files = [("image", (photo.name, photo.read_bytes())) for photo in photos]
    return http.post("/v1/memory/corrections", files=files, data={"caption": captions, **fields}, headers=KEY)


def test_several_corrections_are_one_version_or_none(http, folder, photos):
    version = Bank(folder).version
    for images, captions, message in [
        (photos[:2], ["One"], "2 images and 1 captions"),
        (photos[:2], ["One", "..."], f"{photos[1].name}: a caption needs at least one word"),
        ([photos[0], photos[0]], ["One", "Two"], "image 2 of the form is the same file, with another caption"),
        ([photos[0], folder / "manifest.json"], ["One", "Two"], "cannot read manifest.json"),
        (photos[:1] * 65, ["One"] * 65, "Too many files"),
    ]:
        refused = correct_all(http, images, captions)
        assert refused.status_code == 400 and message in refused.json()["error"]
    done = correct_all(http, [*photos[:2], photos[0]], ["One\r\nline", "Two", "One\nline"], teach=True).json()
    assert (done["bank_version"], done["ids"][0]) == (version + 1, done["ids"][2])
    assert [caption(http, photo)["caption"] for photo in photos[:2]] == ["One\nline", "Two"]
    listed = http.get(EXAMPLES, params={"corrections": True}).json()
    assert {(record["id"], record["teaches"]) for record in listed["records"]} == {(id, True) for id in done["ids"]}
    assert store(http, photos[2], caption="No pin", teach=True).status_code == 400


def test_with_partial_a_bad_image_keeps_no_other_out(http, folder, photos):
    version, images = Bank(folder).version, [folder / "manifest.json", *photos[:3], photos[2]]
    done = correct_all(http, images, ["A", "Good", "Bad \0", "One", "Other"], partial=True).json()
    assert [error is None for error in done["errors"]] == [bool(image_id) for image_id in done["ids"]]
    assert [error is None for error in done["errors"]] == [False, True, False, False, False]
    assert (done["bank_version"], Bank(folder).manifest.counts.corrections) == (version + 1, 1)
    assert correct_all(http, images[:1], ["A"], partial=True).json()["bank_version"] == version + 1


def test_a_removed_image_is_skipped_unless_it_is_to_be_put_back(http, photos):
    http.delete(f"{EXAMPLES}/{store(http, photos[1], caption='Gone', pin=True).json()['id']}")
    done = correct_all(http, photos[:3], ["...", "Two", "Three"], partial=True).json()
    assert (done["skipped"], done["ids"][1]) == ([1], None) and "pinned" not in caption(http, photos[1])
    assert correct_all(http, photos[1:2], ["Two"], replace=True).json()["skipped"] == []
    assert caption(http, photos[1])["caption"] == "Two"


def test_an_edit_keeps_what_it_does_not_mention(http, photos):
    def held():
        [record] = http.get(EXAMPLES, params={"corrections": True}).json()["records"]
        return *record["captions"], record["teaches"], record["exact"]

    store(http, photos[0], caption="Frist", pin=True, teach=True, exact=True)
    store(http, photos[0], caption="First", pin=True)
    assert held() == ("First", True, True)
    correct_all(http, photos[:1], ["Second"], teach=False)
    assert held() == ("Second", False, True)


def test_under_redaction_a_copys_correction_replaces_the_originals(client_of, model, folder, photos):
    discreet, local = (
        client_of("right", model=model.source, memory=str(folder), redact=True),
        Captioner.load(model.source, folder),
    )
    local.correct(photos[0], "Old", id="patient-7")
    form = {"files": {"image": support.copy_of(photos[0], 0.5, 90)}, "data": {"caption": "New", "pin": True}}
    assert discreet.post(EXAMPLES, **form).json()["id"] is None
    assert (local.caption(photos[0]), local.list_memory(corrections=True).total) == ("New", 1)


def test_the_history_names_what_each_version_changed_and_undo_passes_over_what_was_removed(http, folder, photos):
    def changed(version):
        changes = http.get(f"/v1/memory/versions/{version}").json()["changes"]
        return [[record and record["captions"][0] for record in change.values()] for change in changes]

    def undoable():
        return http.get("/v1/memory/versions").json()["undoable"]

    texts = [(0, "First"), (0, "Second"), (1, "Secret")]
    *_, secret = [store(http, photos[number], caption=text, pin=True).json() for number, text in texts]
    assert [changed(version) for version in (3, 4, 5)] == [[[None, "First"]], [["First", "Second"]], [[None, "Secret"]]]
    assert (undoable(), http.get("/v1/memory/versions/2").json()["total"]) == (5, 96)
    http.delete(f"{EXAMPLES}/{secret['id']}")
    assert (undoable(), changed(5), changed(6)) == (4, [], [])
    http.post("/v1/memory/rollback?version=3")
    assert (undoable(), changed(7)) == (3, [["Second", "First"]])
    edits.set_method(folder, Mixing(k=2, weight=0.5))
    assert undoable() is None  # going back would undo that too
    assert [http.get(f"/v1/memory/versions/{version}").status_code for version in (1, 99)] == [404, 404]


def test_the_listing_is_pythons_without_paths_and_is_off_when_redacted(http, client_of, model, folder):
    local = Captioner.load(model.source, folder).list_memory("RED", offset=2, limit=3)
    listed = http.get(EXAMPLES, params={"search": "RED", "offset": 2, "limit": 3}).json()
    records = [{key: value for key, value in vars(record).items() if key != "image"} for record in local.records]
    assert (
        listed == {"bank_version": local.bank_version, "total": local.total, "records": records} and len(records) == 3
    )
    assert "the options are bank, search, corrections" in http.get(f"{EXAMPLES}?q=a").json()["error"]
    discreet = client_of(model=model.source, memory=str(folder), redact=True)
    assert discreet.get(EXAMPLES).status_code == discreet.get("/v1/memory/versions/2").status_code == 403
    assert client_of(model=model.source).get(EXAMPLES).status_code == 404


def test_a_rollback_needs_the_token_and_undoes_no_edit_unseen(http, folder, photos):
    def roll_back(headers=KEY, **options):
        return http.post("/v1/memory/rollback", params=options, headers=headers)

    first = store(http, photos[0], caption="First", pin=True).json()
    version = store(http, photos[0], caption="Second", pin=True).json()["bank_version"]
    assert [entry["version"] for entry in http.get("/v1/memory/versions").json()["versions"]] == [
        *range(1, version + 1)
    ]
    unsigned = roll_back({"Authorization": ""}, version=1)
    refused = unsigned, roll_back(), roll_back(version=99), roll_back(version=1, newest=version - 1)
    assert [response.status_code for response in refused] == [401, 422, 409, 409]
    assert roll_back(version=first["bank_version"], newest=version).json()["bank_version"] == version + 1
    assert caption(http, photos[0])["caption"] == "First"


def test_a_pretrained_model_is_served_and_corrected(client_of, photos, tmp_path):
    source = support.tiny_pretrained(tmp_path)
    model = Model.load(source)
    features, texts = model.encode([load_image(photo) for photo in photos[:4]]), [["A red star", "A blue ring"]] * 4
    transform = read_captions(model, texts, features).fit(KeyRecipe())
    folder = Bank.create(
        tmp_path / "memory",
        provenance_of(model, Mixing(), transform, []),
        transform.to_bytes(),
        2,
        Mixing(k=4, weight=0.9),
    ).location
    http, local = client_of("right", model=source, memory=str(folder)), Captioner.load(source, folder)

    assert store(http, photos[0], caption="A zeppelin above Köln").status_code == 200
    answer = caption(http, photos[2], evidence=True)
    assert answer.items() >= local.explain(photos[2]).to_dict().items()
    assert answer["words"][0]["tokens"][0]["neighbours"] and max(len(word["tokens"]) for word in answer["words"]) > 1
    assert (
        store(http, photos[1], caption="Pinned <b>", pin=True).json()["after"]
        == local.caption(photos[1])
        == "Pinned <b>"
    )
