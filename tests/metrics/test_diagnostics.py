import pytest

from memcap_ray.metrics.diagnostics import diagnose, is_dangling, restated_sentence_rate, soundness


def test_diagnostics_equal_a_count_by_hand():
    captions = ["A dog runs fast. a dog runs fast! A dog runs with a.", "A dog runs fast", "a dog, runs fast.", ""]
    assert diagnose(captions) == pytest.approx(
        {
            "distinct_captions": 3 / 4,
            "repeated_sentences": 1 / 5,
            "restated_sentences": 2 / 5,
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


@pytest.mark.parametrize(
    ("caption", "share"),
    [
        ("There is no pleural effusion or pneumothorax. No pneumothorax or large effusions are seen.", 1 / 2),
        ("The lungs are clear. Heart size is normal. Clear lungs.", 1 / 3),
        ("It is there. It is there.", 1 / 2),
        ("The heart is normal. The mediastinum is normal.", 0),
        ("A sofa. A lamp stands beside the sofa.", 0),
        ("一只狗在跑。狗在跑。", 1 / 2),
        ("No pneumothorax or pleural effusion. There is no pneumothorax.", 1 / 2),
        ("It is a kitchen. The kitchen has a white fridge.", 0),
    ],
)
def test_a_repeat_in_other_words_counts(caption, share):
    assert restated_sentence_rate([caption]) == pytest.approx(share)


def test_only_collapse_and_more_repeats_than_peoples_discount_a_score():
    people = diagnose([f"Room {number} is bright. A lamp burns." for number in range(12)])
    assert soundness(diagnose([f"Room {number % 4} is bright." for number in range(12)]), people) == pytest.approx(1)
    assert soundness(diagnose(["A lamp burns."] * 12), people) == pytest.approx(1 / 4)
    assert soundness(diagnose(["A lamp burns. There burns a lamp."] * 12), people) == pytest.approx(1 / 8)
