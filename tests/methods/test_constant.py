import numpy as np

from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.encoders.base import Features
from memcap_ray.memory.bank import edits
from memcap_ray.memory.bank.examples import serial
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.reader import Memory
from memcap_ray.memory.retrieval.datastore import LocalDatastore
from memcap_ray.methods import constant
from memcap_ray.methods.base import Query
from tests.memory.bank.helpers import entries, image, new_bank


def test_a_request_that_arrives_while_the_example_is_being_read_gets_its_caption_too(tmp_path, monkeypatch):
    new_bank(tmp_path)
    edits.add(tmp_path, entries(image("typical", "a red dog")))
    bank = Bank(tmp_path)
    memory = Memory(bank, LocalDatastore(bank), "constant", {}, None)
    settings = constant.ConstantSettings(example=f"{serial('set', 'typical'):x}")
    query, captions = Query(Features.of(np.ones((1, 4)))), []

    def request():
        [proposal] = constant.Constant(None, memory, [query]).propose(settings, DecodeConfig(), evidence=False)
        captions.append(proposal.candidates[0].text)

    def split_after_another_request(*arguments):
        monkeypatch.setattr(constant, "split_captions", split_captions)
        request()  # as another thread's would
        return split_captions(*arguments)

    split_captions = constant.split_captions
    monkeypatch.setattr(constant, "split_captions", split_after_another_request)
    request()
    assert captions == ["a red dog", "a red dog"]
