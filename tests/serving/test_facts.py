"""Facts over HTTP: which ones a bank has, reading them from a table, and storing them with what is taught."""

import io
import json
import zipfile

import openpyxl
import pytest

from memcap_ray.memory.bank.store import Bank
from memcap_ray.serving import facts

CLEAN = 'image,Brand,colour\na.png,"Smith, ""Jr"" & Söhne",Red\nmore/b.png,Kite,\n'
READ = {
    "columns": ["Brand", "colour"],
    "images": [
        {"image": "a.png", "facts": {"Brand": 'Smith, "Jr" & Söhne', "colour": "Red"}},
        {"image": "more/b.png", "facts": {"Brand": "Kite"}},
    ],
}


@pytest.fixture
def http(client_of, own_shop):
    return client_of("right", model=own_shop.source, memory=own_shop.bank)


def workbook(*rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


def corrected(http, photos, **fields):
    files = [("image", (photo.name, photo.read_bytes())) for photo in photos]
    captions = [f"Title {number}" for number in range(len(photos))]
    return http.post("/v1/memory/corrections", files=files, data={"caption": captions, **fields})


def stored_facts(bank):
    return {image.captions[0]: image.facts for image in Bank(bank).images() if image.captions[0].startswith("Title")}


def test_a_bank_tells_its_facts_and_whether_it_omits(http, client_of, model, bank):
    told = http.get("/v1/facts").json()
    assert [fact["name"] for fact in told["facts"]] == ["Brand", "colour"] and told["omits_unsure"]
    plain = client_of(model=model.source, memory=str(bank.path))
    assert plain.get("/v1/facts").json() == {"facts": [], "omits_unsure": False}
    assert "the bank has no facts" in plain.post("/v1/facts/table", content=CLEAN).json()["error"]


def test_a_table_as_people_save_it_gives_what_a_clean_one_does(http):
    saved = [
        CLEAN,
        '\ufeffFile Name;cost; BRAND ;Colour\r\na.png;1,5;"Smith, ""Jr"" & Söhne";Red\r\nmore\\b.png;2;Kite;N/A\r\n;;;',
        'Stock in May\n\nphoto\tcolour\tbrand\na.png\tRed\tSmith, "Jr" & Söhne\nmore/b.png\t\tKite\n',
        f"{CLEAN}more/b.png,Kite,Blue\nmore/b.png,Kite,Green\n",
        workbook(["image", "brand", "colour"], ["a.png", 'Smith, "Jr" & Söhne', "Red"], ["more/b.png", "Kite"]),
    ]
    assert [http.post("/v1/facts/table", content=table).json() for table in saved] == [READ] * len(saved)


def test_a_bad_table_gets_one_message_that_names_no_flag_or_path(http, monkeypatch):
    monkeypatch.setattr(facts, "MAX_ROWS", 2)
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(facts.MAX_UNPACKED_BYTES + 1))
    problems = {
        b"": "the table: the file is empty",
        CLEAN.encode("cp1252"): "the table, line 2: it is not plain UTF-8 text; save it as UTF-8",
        b"sku,brand\n7,Kite\n": "expected an image column, but found 'sku', 'brand'; call the right one",
        b"image,maker\na.png,Kite\n": "which are 'Brand', 'colour'",
        b'image,brand\na.png,"Kite\n': "line 2: a quoted cell does not end",
        f"{CLEAN}c.png,Bolt,Red\n".encode(): "more than 2 rows",
        workbook(["image", "brand"])[:200]: "not a readable xlsx workbook",
        bomb.getvalue(): "unpacks to more than 64 MiB",
    }
    for table, problem in problems.items():
        response = http.post("/v1/facts/table", content=table)
        message = response.json()["error"]
        assert response.status_code == 400 and problem in message and "--" not in message and "/tmp" not in message
    assert "as the body" in http.post("/v1/facts/table", files={"table": CLEAN}).json()["error"]


@pytest.mark.parametrize("pin", [False, True])
def test_an_example_or_a_correction_keeps_its_facts(http, own_shop, photos, pin):
    def send(*facts):
        fields = {"caption": "Title 0", "pin": pin, "fact": facts}
        return http.post("/v1/memory/examples", files={"image": photos[0].read_bytes()}, data=fields)

    assert send("brand=A=B & Co", "Colour=Teal").status_code == 200
    given = {"Brand": "A=B & Co", "colour": "Teal"}
    assert stored_facts(own_shop.bank) == {"Title 0": given}
    assert http.get("/v1/memory/examples?search=Title").json()["records"][0]["facts"] == given

    version = send("brand=Other").json()["bank_version"]
    assert stored_facts(own_shop.bank) == {"Title 0": {"Brand": "Other"}}
    assert http.get("/v1/memory/versions").json()["undoable"] == version
    for bad, problem in ("size=9", "no fact 'size'"), ("Kite", "NAME=VALUE"):
        assert send(bad).status_code == 400 and problem in send(bad).json()["error"]
    assert Bank(own_shop.bank).version == version


def test_corrections_take_facts_for_all_and_for_each(http, own_shop, photos):
    version, own = Bank(own_shop.bank).version, [json.dumps(row) for row in ({"BRAND": "Bolt"}, {}, {"size": 9})]
    problems = {
        "no fact 'size'": {"facts": own},
        "3 images and 2 `facts`": {"facts": own[:2]},
        "'facts': invalid JSON": {"facts": ["brand=Kite"] * 3},
        "no fact 'cost'": {"fact": "cost=1", "partial": True},
    }
    for problem, fields in problems.items():
        response = corrected(http, photos[:3], **fields)
        assert response.status_code == 400 and problem in response.json()["error"]
    assert Bank(own_shop.bank).version == version

    errors = corrected(http, photos[:3], facts=own, fact=["brand=Kite", "colour=Red"], partial=True).json()["errors"]
    assert errors[:2] == [None, None] and errors[2].startswith(f"{photos[2].name}: the bank has no fact 'size'")
    assert stored_facts(own_shop.bank) == {
        "Title 0": {"Brand": "Bolt", "colour": "Red"},
        "Title 1": {"Brand": "Kite", "colour": "Red"},
    }
