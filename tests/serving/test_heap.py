import platform

import numpy as np
import psutil
import pytest

from memcap_ray.serving import heap


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it does nothing without glibc")
def test_a_file_that_was_only_read_is_released_and_one_that_was_changed_in_memory_keeps_its_changes(tmp_path):
    size, weights = 2**25, {}
    for name in ("read", "changed"):
        np.ones(size, np.uint8).tofile(tmp_path / name)
        weights[name] = np.memmap(tmp_path / name, mode="c")
        assert weights[name].sum() == size
    weights["changed"][0] = 2

    heap.release_loaded_files()
    resident = {mapping.path: mapping.rss for mapping in psutil.Process().memory_maps()}
    assert resident[str(tmp_path / "read")] == 0
    assert (weights["read"].sum(), weights["changed"].sum()) == (size, size + 1)
