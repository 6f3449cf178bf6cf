import json

import pytest

from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.listing import list_records
from memcap_ray.memory.bank.store import Bank
from tests.memory.bank.helpers import entries, image, new_bank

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
    live = sorted((one for one in bank.images() if one.kind.is_correction or not corrections), key=lambda one: one.id)
    live.sort(key=lambda one: one.added or "", reverse=True)
    truth = [(one.id, one.captions) for one in live if any(wanted in text.lower() for text in [one.id, *one.captions])]
    pages = [list_records(bank, search, corrections, offset, 7) for offset in range(0, 50, 7)]
    assert [(one.id, one.captions) for page in pages for one in page.records] == truth
    assert {page.total for page in pages} == {len(truth)}


def test_the_command_prints_a_line_for_each_and_says_how_to_go_on(folder, cli):
    lines = list(map(json.loads, cli("memory", "list", folder, "--json").out.splitlines()))
    assert lines == [vars(one) for one in list_records(Bank(folder), limit=None).records] and len(lines) == 40
    page = cli("memory", "list", folder, "--corrections", "--limit", 1)
    assert (
        page.out == "2026-01-02/0\tset, teaches\t-\t2026-01-02\tplain | Größe 0\n" and "--offset 1 goes on" in page.err
    )
