import platform

import numpy as np
import psutil
import pytest

from memcap_ray import Captioner
from memcap_ray.encoders.text import load_text_tower
from memcap_ray.serving import heap, service
from memcap_ray.serving.config import ServeConfig
from memcap_ray.serving.engine import Engine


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


def test_a_server_lets_go_of_the_text_tower_only_once_it_is_idle(own_shop, photos):
    served = service.Service(Engine(ServeConfig(model=own_shop.source, memory=own_shop.bank)), {})
    captioner = Captioner.load(memory=own_shop.bank)
    for word in "Quokka", "Wombat":
        captioner.correct(photos[0], f"A {word}", teach=True)
        for _ in range(service.IDLE_TOWER_ROUNDS):
            served.release_idle_tower()
        assert load_text_tower.cache_info().currsize == 1
    served.release_idle_tower()
    assert load_text_tower.cache_info().currsize == 0
    assert captioner.correct(photos[0], "A Numbat", teach=True).after == "A Numbat"
