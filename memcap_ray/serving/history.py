"""Which of a bank's edits an undo would take back."""

from memcap_ray.memory.bank import listing
from memcap_ray.memory.bank.store import Bank


def undoable_version(newest: Bank) -> int | None:
    """Return the last version that added or corrected something which the bank still holds.

    Going back to the version before it undoes that and nothing else. Return None if another kind of edit is in the way.
    """
    kept, bank = newest.head.kept, newest
    while (earlier := bank.manifest.restores or bank.version - 1) in kept:
        before, kind = Bank(newest.location, earlier), bank.manifest.kind_of_edit
        if kind not in ("add", "correct", "remove", "rollback"):
            return None
        if kind in ("add", "correct") and listing.changes(before, bank, limit=0).total:
            return bank.version
        bank = before
    return None
