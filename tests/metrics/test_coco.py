import shutil

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from memcap_ray.core.errors import InputError
from memcap_ray.metrics.cider import cider
from memcap_ray.metrics.coco import Scorer, ptb_tokenize, score_captions

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")

CAPTIONS = ["A dog's ball (red) isn't here.", "Two men, riding bikes!", "A café in ISTANBUL"]
REFERENCES = [
    ["The dog's ball is not here.", "A red ball"],
    ["Two men riding bikes on a road."],
    ["A small café in Istanbul.", "People sit outside"],
]


@needs_java
def test_scores_equal_pycocoevalcaps_in_any_locale(monkeypatch, capfd):
    def tokenize(groups):
        return PTBTokenizer().tokenize({i: [{"caption": text} for text in group] for i, group in enumerate(groups)})

    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Dfile.encoding=UTF-8")
    truth, said = tokenize(REFERENCES), tokenize([caption] for caption in CAPTIONS)
    mean, per_image = Cider().compute_score(truth, said)
    expected = [mean, *Bleu(4).compute_score(truth, said)[0], Rouge().compute_score(truth, said)[0]]
    capfd.readouterr()

    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=tr -Duser.country=TR -Dfile.encoding=US-ASCII")
    scorer = Scorer(REFERENCES)
    scores = scorer.score(CAPTIONS, meteor=False)
    assert list(scores.overall) == ["CIDEr", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L"]
    np.testing.assert_allclose(list(scores.overall.values()), 100 * np.array(expected))
    np.testing.assert_allclose([scores.per_image_cider, scorer.cider(CAPTIONS)], [100 * per_image] * 2)
    assert (scores.tokenizer, *capfd.readouterr()) == ("PTB", "", "")


@needs_java
def test_no_caption_disturbs_its_neighbours():
    breaks = [f"a{mark}b" for mark in ("\n", "\r", "\r\n", "\x0b", "\x0c", "\x85", "\u2028", "\u2029")]
    odd = ["", "...", "🐕", "\ud83d", "\x00", "<a href='x", "y'>", "<!-- a", "b -->", "一只狗", "555", "123"]
    tokenized = ptb_tokenize(["", *breaks, *odd, "The cafe\u0301.", "", ""])
    assert tokenized[1 : len(breaks) + 1] == ["a b"] * len(breaks)
    assert tokenized[-6:] == ["一只狗", "555", "123", "the café", "", ""]


@needs_java
def test_one_meteor_serves_every_system_whatever_the_text_or_locale(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    references = [["a dog runs"], ["a café ||| a bar", ""], ["two 狗 sleep"]]
    with Scorer(references) as scorer:
        assert scorer.score([group[0] for group in references]).overall["METEOR"] == pytest.approx(100)
        running = scorer._meteor
        assert scorer.score(["", "", ""]).overall["METEOR"] == 0
        assert 0 < scorer.score(["a dog\r\nruns", "|||", ""]).overall["METEOR"] < 100
        assert scorer._meteor is running
    assert running._process.poll() is not None


@pytest.mark.parametrize("java", [None, "#!/bin/sh\necho Unable to locate a Java Runtime >&2\nexit 1"])
def test_without_java_the_other_scores_are_given(monkeypatch, tmp_path, java):
    if java:
        (tmp_path / "java").write_text(java)
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = score_captions(CAPTIONS, REFERENCES)
    assert scores.tokenizer == "plain" and "METEOR" not in scores.overall and len(scores.overall) == 6
    np.testing.assert_allclose(scores.per_image_cider, cider(CAPTIONS, REFERENCES))


def test_chinese_is_scored_by_character():
    scores = score_captions(["一只黑狗在跑。", "两个人"], [["一只白狗在跑。"], ["两个人"]])
    assert scores.tokenizer == "plain"
    assert scores.overall["BLEU-1"] == pytest.approx(100 * 8 / 9)


@pytest.mark.parametrize("references", [[], [["a dog"], []], [["..."]]])
def test_references_with_nothing_in_them_are_refused(references):
    with pytest.raises(InputError, match="reference"):
        Scorer(references)
