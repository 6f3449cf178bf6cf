"""Keeping a server's memory quick to use during a batch, and small between batches. Without glibc this does nothing."""

import ctypes
import mmap
import platform

import psutil
from PIL import Image

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_TOP_PAD = -1, -3, -2
_LARGE_MAPPING_BYTES = 2**24
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Do for this running process what `TORCH_WORKER` does for a Ray worker, through its environment.

    Outside the main thread, glibc otherwise returns tensors to the system at every layer, and faults them in again.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)
        _GLIBC.mallopt(_M_TOP_PAD, 2**27)
        Image.core.set_block_size(2**29)  # a large image is then one block, which is mapped and freed on its own


def release_loaded_files() -> None:
    """Stop holding the pages of large files that were read while loading. Call it before any request is answered.

    Most are never read again, such as the fp32 weights of an int8 encoder. The rest come back from the system's cache.
    """
    if not _GLIBC:
        return
    for mapping in psutil.Process().memory_maps(grouped=False):
        is_file = mapping.path.startswith("/") and not mapping.path.startswith("/dev/")
        is_as_on_disk = not (mapping.anonymous or mapping.swap)
        if is_file and is_as_on_disk and mapping.rss >= _LARGE_MAPPING_BYTES:
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            _GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def trim() -> None:
    """Return to the system what a large upload left free."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
