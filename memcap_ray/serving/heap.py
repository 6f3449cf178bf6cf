"""Keeping glibc's heap quick during a batch, and small between batches. With another C library this does nothing."""

import ctypes
import platform

from PIL import Image

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_TOP_PAD = -1, -3, -2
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


def trim() -> None:
    """Return to the system what a large upload left free."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
