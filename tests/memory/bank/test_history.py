"""A bank keeps a bounded history, and each upload once."""

import pytest

from memcap_ray.core.errors import InputError
from memcap_ray.core.storage import digest
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import Kind
from memcap_ray.memory.bank.manifest import DEFAULT_HISTORY
from memcap_ray.memory.bank.store import Bank
from tests.memory.bank.helpers import contents, entries, files, image, new_bank, scenery, uploaded


def test_every_kept_version_is_whole_and_no_other_file_stays(folder):
    assert edits.info(folder)["history"] == DEFAULT_HISTORY
    edits.set_history(folder, 4)
    seen = {}
    for step in range(12):
        if step % 4 == 3:
            edits.rollback(folder, Bank(folder).head.oldest)  # whose segments outlive the version that wrote them
        else:
            edits.add(folder, entries(uploaded(f"upload{step}"), image("1.jpg", f"words {step}")))
        seen[Bank(folder).version] = contents(folder)
        kept = [Bank(folder, version) for version in Bank(folder).head.kept]
        needed = {
            "manifest.json",
            *kept[0].manifest.transforms,
            *(f"versions/{manifest.version:06d}.json" for manifest in kept),
        }
        for bank in kept:
            needed |= {
                f"segments/{record.name}.{kind}" for record in bank.manifest.segments for kind in record.checksums
            }
            needed |= {f"pixels/{name}" for segment in bank.segments.values() for name in segment.uploads()}
        assert files(folder) == needed
    assert len(kept) == len(edits.log(folder)) == 4
    assert all(
        sorted((record.id, record.captions) for record in bank.images()) == seen[bank.version][0] for bank in kept
    )
    with pytest.raises(InputError, match="no version 5: only the last 4 are kept; it has 12 to 15"):
        edits.rollback(folder, 5)


def test_a_bound_of_zero_keeps_everything_and_outlasts_rollback_and_compaction(folder):
    edits.set_history(folder, 0)
    edits.rollback(folder, 2)
    edits.compact(folder)
    assert Bank(folder).manifest.history == 0


def test_a_version_stays_the_same_to_its_readers_until_a_removal_reaches_it(folder):
    edits.set_history(folder, 4)
    stamp = Bank(folder).digest
    edits.add(folder, entries(image("late")))
    edits.remove(folder, ["late"])
    assert Bank(folder, 3).digest == stamp
    edits.remove(folder, ["1.jpg"])
    assert Bank(folder, 3).digest != stamp


def test_an_upload_is_stored_once_and_erased_with_its_last_image(tmp_path):
    new_bank(tmp_path)
    edits.add(tmp_path, entries(uploaded("photo"), uploaded("photo", source="other", kind=Kind.TEACHING_CORRECTION)))
    [file] = tmp_path.glob("pixels/*")
    written = file.stat().st_mtime_ns
    edits.add(tmp_path, entries(*scenery(9)))
    edits.reshard(tmp_path, 3)
    edits.remove(tmp_path, ["photo"], source="other")
    edits.compact(tmp_path)
    assert (file.name, file.stat().st_mtime_ns, Bank(tmp_path).image("set", "photo").pixels) == (
        (digest("photo"), written, b"photo")
    )
    assert not any(table["pixels"].drop_null() for table in (s.images() for s in Bank(tmp_path).segments.values()))
    edits.remove(tmp_path, ["photo"])
    edits.compact(tmp_path)
    assert not file.exists()
