import json
from itertools import pairwise

import pytest

from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.listing import changes, list_records
from memcap_ray.memory.bank.store import Bank
from tests.memory.bank.helpers import entries, image, new_bank, scenery

WORDS = ["Größe", "a.b", "axb", "dog", "100%"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    new_bank(folder := tmp_path_factory.mktemp("listed"), shards=3)
    for day, count in ((None, 30), ("2026-01-02", 9), ("2026-01-01", 3)):
        made = (
            image(
                f"{day}/{n}",
                "plain",
                f"{WORDS[n % 5]}\n{n}",
                added=day,
                kind=Kind.TEACHING_CORRECTION if n % 4 == 0 else Kind.EXAMPLE,
            )
            for n in range(count)
        )
        edits.add(folder, entries(*made))
    edits.add(folder, entries(image("None/1", "changed dog", added="2026-02-01")))
    edits.remove(folder, ["None/3", "2026-01-02/4"])
    return folder


@pytest.mark.parametrize("corrections", [False, True])
@pytest.mark.parametrize("search", [None, "GRÖßE", "gro\u0308", "a.b", "%", " dog ", "01-02/", "absent"])
def test_the_pages_together_are_the_live_records_that_match_newest_first(folder, search, corrections):
    bank, wanted = Bank(folder), (search or "").strip().lower().replace("o\u0308", "ö")
    live = sorted(
        (record for record in bank.images() if record.kind.is_correction or not corrections),
        key=lambda record: record.id,
    )
    live.sort(key=lambda record: record.added or "", reverse=True)
    truth = [
        (record.id, record.captions)
        for record in live
        if any(wanted in text.lower() for text in [record.id, *record.captions])
    ]
    pages = [list_records(bank, search, corrections, offset, 7) for offset in range(0, 50, 7)]
    assert [(record.id, record.captions) for page in pages for record in page.records] == truth
    assert {page.total for page in pages} == {len(truth)}


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("creme", ["dessert"]),
        ("BRULEE cre\u0300me", ["dessert"]),
        ("vanilla dessert brûlée", ["dessert"]),
        ("creme shoes", []),
        ("shoes red", ["plain", "größe"]),
        ("grosse", ["größe"]),
        ("lodz men's", ["polish"]),
        ("ΟΔΟΣ", ["greek"]),
        ("कल", []),  # a vowel sign is no accent
        ("काल", ["hindi"]),
    ],
)
def test_a_search_finds_its_words_in_any_order_with_or_without_accents(tmp_path, search, expected):
    captions = {
        "dessert": ["Crème Brûlée", "With vanilla"],
        "plain": ["Red running shoes"],
        "größe": ["Shoes, red"],
        "polish": ["Men’s cap from Łódź"],
        "greek": ["Μια οδός"],
        "hindi": ["काला जूता"],
    }
    new_bank(tmp_path)
    edits.add(tmp_path, entries(*(image(name, *texts) for name, texts in captions.items())))
    assert {record.id for record in list_records(Bank(tmp_path), search).records} == set(expected)


def test_the_changes_between_versions_are_the_differences_of_their_whole_listings(tmp_path):
    new_bank(tmp_path, shards=2)
    for start in range(0, 12, 3):  # small additions, which merge the segments before them
        edits.add(tmp_path, entries(*scenery(3, start)))
    edits.add(tmp_path, entries(image("1.jpg", "another caption"), *scenery(2, 12)))
    edits.remove(tmp_path, ["4.jpg"])
    edits.rollback(tmp_path, 3)
    edits.reshard(tmp_path, 3)
    banks, totals = [Bank(tmp_path, version) for version in Bank(tmp_path).head.kept], []
    for earlier, later in pairwise(banks):
        old, new = ({record.id: record for record in list_records(bank).records} for bank in (earlier, later))
        expected = [(old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]
        compared = changes(earlier, later, limit=100)
        assert sorted(((change.before, change.after) for change in compared.changes), key=str) == sorted(
            expected, key=str
        )
        totals.append(changes(earlier, later, limit=0).total)
    assert totals == [3, 2, 3, 3, 3, 0, 9, 0]


def test_the_command_prints_a_line_for_each_and_says_how_to_go_on(folder, cli):
    lines = list(map(json.loads, cli("memory", "list", folder, "--json").out.splitlines()))
    assert lines == [vars(record) for record in list_records(Bank(folder), limit=None).records] and len(lines) == 40
    page = cli("memory", "list", folder, "--corrections", "--limit", 1)
    assert (
        page.out == "2026-01-02/0\tset, teaches\t-\t2026-01-02\tplain | Größe 0\n" and "--offset 1 goes on" in page.err
    )
