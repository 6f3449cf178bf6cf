import pytest

from memcap_ray.metrics.diagnostics import diagnose, is_dangling


def test_diagnostics_equal_a_count_by_hand():
    captions = ["A dog runs fast. a dog runs fast! A dog runs with a.", "A dog runs fast", "a dog, runs fast.", ""]
    assert diagnose(captions) == pytest.approx(
        {
            "distinct_captions": 3 / 4,
            "repeated_sentences": 1 / 5,
            "repeated_trigrams": 3 / 11,
            "dangling_endings": 1 / 4,
            "sentences_per_caption": 5 / 4,
            "words_per_sentence": 21 / 5,
            "words_per_caption": 21 / 4,
        }
    )
    assert set(diagnose([]).values()) == {0}


@pytest.mark.parametrize("caption", ["a dog with a", "A man sits ON.", "a cat and. It sleeps.", "a boy holds his ,"])
def test_dangling(caption):
    assert is_dangling(caption)


@pytest.mark.parametrize("caption", ["", "a dog jumps up", "A crowd looks on.", "a boy next to her", "一只狗。"])
def test_whole(caption):
    assert not is_dangling(caption)
