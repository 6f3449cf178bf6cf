from memcap_ray.choosing import without_repeats
from memcap_ray.decoding.config import DecodeConfig
from memcap_ray.methods.copying import copy_of
from tests.support import similar_image

TEXT = "No effusion or pneumothorax. There is no large pneumothorax or effusion. The heart is normal."
CANDIDATE = copy_of(similar_image([TEXT]), TEXT, DecodeConfig(), None)


def test_a_restated_sentence_goes_with_its_evidence():
    shorter = without_repeats(CANDIDATE, DecodeConfig())
    assert shorter.text == "No effusion or pneumothorax. The heart is normal."
    words = [(word.sentence, word.word) for word in shorter.explain()[:-1]]
    assert words == [(0, word) for word in ("No", "effusion", "or", "pneumothorax", ".")] + [
        (1, word) for word in ("The", "heart", "is", "normal", ".")
    ]


def test_it_stays_if_it_has_a_required_word():
    assert without_repeats(CANDIDATE, DecodeConfig(require=["large"])).text == TEXT
