"""The hidden draft that a local file is written to, before a rename puts it in the file's place.

A draft is locked while it is written, so one that can be locked was left by a writer that was killed.
"""

import errno
import fcntl
import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.draft", re.DOTALL)
_NAME_BYTES = 200
"""How much of a file's name its draft's name holds, so that it fits in the 255 bytes that a name may have."""
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def draft_of(file: Path, mode: int) -> Iterator[Path]:
    """Yield an empty draft beside `file`, which is deleted unless the block renames it.

    A new file's draft has `mode`, less the umask. One that will replace a file is private until `copy_protection`.
    """
    if file.exists() and not file.is_file():  # a rename would replace a device, such as /dev/null behind a link
        raise FileExistsError(errno.EEXIST, "It is not an ordinary file, so memcap will not replace it", str(file))
    name = os.fsencode(file.name)[:_NAME_BYTES].decode(errors="ignore")
    for earlier in _drafts_at_first_write(file.parent).pop(name, ()):
        _delete_if_abandoned(earlier)
    draft, descriptor = _create_locked(file, name, 0o600 if file.exists() else mode)
    try:
        yield draft
    finally:
        if draft.exists():
            draft.unlink()
        os.close(descriptor)


def _create_locked(file: Path, name: str, mode: int) -> tuple[Path, int]:
    while True:
        draft = file.with_name(f".{name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(file)) from None
        with suppress(OSError):  # where there are no locks, no draft is taken for abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if draft.exists():  # another process may have cleared it in the moment before the lock
            return draft, descriptor
        os.close(descriptor)


def copy_protection(file: Path, draft: Path) -> None:
    """Give the draft the owner, mode, access list and extended attributes of the file that it will replace."""
    try:
        old = file.stat()
    except FileNotFoundError:
        return
    copy_owner(old, draft)
    mode, same_group = stat.S_IMODE(old.st_mode), draft.stat().st_gid == old.st_gid
    if not same_group:  # the new group gets no more than everyone else does
        mode = (mode & ~stat.S_IRWXG) | ((mode & stat.S_IRWXO) << 3)
    if hasattr(os, "listxattr"):
        _copy_attributes(file, draft, with_access_list=same_group)
    with suppress(PermissionError):  # a FAT disk has no modes
        draft.chmod(mode)


def copy_owner(old: os.stat_result, path: Path) -> None:
    """Give `path` the old file's owner and group. Only root may set the owner, so anyone else sets just the group."""
    for user in (old.st_uid, -1):
        with suppress(OSError):
            os.chown(path, user, old.st_gid)
            return


def _copy_attributes(file: Path, draft: Path, with_access_list: bool) -> None:
    with suppress(OSError):
        os.removexattr(draft, _ACCESS_LIST)  # the folder's default one, which could let more people in
    try:
        names = os.listxattr(file)
    except OSError:  # the file system has none
        return
    for name in names:
        if name != _ACCESS_LIST:
            with suppress(OSError):  # some are the system's to set
                os.setxattr(draft, name, os.getxattr(file, name))
    if with_access_list and _ACCESS_LIST in names:
        os.setxattr(draft, _ACCESS_LIST, os.getxattr(file, _ACCESS_LIST))


def clear_drafts(folder: Path, deep: bool) -> None:
    """Delete the folder's abandoned drafts and, with `deep`, those of the folders within it."""
    for draft in (folder.rglob if deep else folder.glob)(".*.draft"):
        if _NAME.fullmatch(draft.name):
            _delete_if_abandoned(draft)


@lru_cache(4096)
def _drafts_at_first_write(folder: Path) -> dict[str, list[Path]]:
    """Return the drafts by their file's name. A folder is listed once, since a job may write a million files there."""
    drafts: dict[str, list[Path]] = {}
    for draft in folder.glob(".*.draft"):
        if match := _NAME.fullmatch(draft.name):
            drafts.setdefault(match[1], []).append(draft)
    return drafts


def _delete_if_abandoned(draft: Path) -> None:
    with suppress(OSError), draft.open("rb") as opened:
        fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        draft.unlink()
