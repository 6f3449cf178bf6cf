"""The scores that papers report (CIDEr, BLEU-1 to 4, METEOR and ROUGE-L), from pycocoevalcap, and their intervals.

Its Java programs, the PTB tokenizer and METEOR, are run from here. Its own wrappers write into their install folder,
follow the locale, and pair lines with the wrong images after a carriage return.
"""

import subprocess
import tempfile
import unicodedata
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import regex
from numpy.typing import ArrayLike
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor import meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.data.placeholders import without_gaps
from memcap_ray.metrics.cider import CiderD
from memcap_ray.text.tags import separator_of_references, split_tags
from memcap_ray.text.words import fold, is_turkish, is_unspaced, plain_words, settle_i

# METEOR cannot read back its own numbers where the decimal mark is a comma, and Turkish lower-cases I to a dotless one.
_JAVA = ("java", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US")


class JavaError(MemcapError):
    """Java is missing, or one of the programs failed."""


def ptb_tokenize(texts: Sequence[str]) -> list[str]:
    """Each text as lower-case PTB tokens with spaces between them and no punctuation."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = [*_JAVA, "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    try:
        process = subprocess.run(command, input=b"".join(map(_line, texts)), capture_output=True, check=False)
    except OSError as error:
        raise JavaError(f"cannot run java: {error.strerror}") from None
    lines = process.stdout.decode(errors="replace").split("\n")[:-1]
    if process.returncode:
        raise JavaError(f"the PTB tokenizer failed: {_first_line(process.stderr or process.stdout)}")
    if len(lines) != len(texts):
        raise JavaError(f"the PTB tokenizer gave {len(lines)} lines for {len(texts)} captions")
    punctuation = set(ptbtokenizer.PUNCTUATIONS)
    return [" ".join(word for word in line.rstrip().split(" ") if word not in punctuation) for line in lines]


class Meteor:
    """A running METEOR 1.5. Starting one takes seconds and up to 2 GB, so keep it for every system to be scored."""

    def __init__(self) -> None:
        jar = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
        command = [*_JAVA, "-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (an unread pipe would fill, and stall the program)
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors)

    def score(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        """The score of all the tokenised captions together, from 0 to 1."""
        try:
            statistics = [
                self._ask(["SCORE", *texts, caption], 1) for caption, texts in zip(captions, references, strict=True)
            ]
            return float(self._ask(["EVAL", *statistics], len(statistics) + 1))  # each image's score, then the total
        except (OSError, ValueError) as error:
            self._errors.seek(0)
            raise JavaError(f"METEOR failed: {_first_line(self._errors.read()) or error}") from None

    def _ask(self, fields: list[str], answers: int) -> str:
        """Send one line, and return the last of its answers."""
        assert self._process.stdin and self._process.stdout
        line = " ||| ".join(field.replace("|||", "") for field in fields)
        self._process.stdin.write(f"{line}\n".encode(errors="replace"))
        self._process.stdin.flush()
        return [self._process.stdout.readline() for _ in range(answers)][-1].decode().strip()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in filter(None, (self._errors, self._process.stdout, self._process.stdin)):
            with suppress(BrokenPipeError):
                file.close()


def _line(text: str) -> bytes:
    return unicodedata.normalize("NFC", f"{' '.join(text.split())}\n").encode(errors="replace")


def _first_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().partition("\n")[0]


PTB, PLAIN, TAGS = "PTB", "plain", "tags"
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")
_OTHER_WORD = regex.compile(rf"{_OTHER_SCRIPT.pattern}[\p{{L}}\p{{M}}]")
"""A lone letter, such as a Greek one in an English caption, is not a word."""


@dataclass(frozen=True)
class Scores:
    """One system's scores, on the papers' scale (x100)."""

    overall: dict[str, float]
    """CIDEr, BLEU-1 to BLEU-4, METEOR and ROUGE-L. METEOR is absent if it was not asked for, or could not be had."""
    per_image_cider: np.ndarray
    tokenizer: str
    """One of "PTB", as in papers, "plain" (`plain_words`) and "tags". Their scores are not comparable."""


class Scorer:
    """Scores any number of systems against the same references, which it tokenises once.

    METEOR starts when first needed and stays up until `close`, or the end of a `with` block.
    """

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        if not references or not all(references):
            raise InputError("scoring needs at least one image, and a reference caption for every image")
        texts = [text for group in references for text in group]
        self._turkish, self._tag_separator = is_turkish(texts), separator_of_references(references)
        if self._tag_separator:
            self.tokenizer, tokenized = TAGS, _tag_tokenize(texts)
        else:
            self.tokenizer, tokenized = _tokenize_references([settle_i(text, self._turkish) for text in texts])
        if not any(tokenized):
            raise InputError("the reference captions hold no words")
        remaining = iter(tokenized)
        self._references = [list(islice(remaining, len(group))) for group in references]
        _warn_of_shared_words(self._references)
        self._meteor: Meteor | None = None
        self._has_meteor = self.tokenizer == PTB

    def score(self, captions: Sequence[str], meteor: bool = True) -> Scores:
        """Score one caption for each image, in the references' order."""
        tokenized = self._tokenize(captions)
        truth, predictions = dict(enumerate(self._references)), {image: [text] for image, text in enumerate(tokenized)}
        cider, per_image = Cider().compute_score(truth, predictions)
        bleu, _ = Bleu(4).compute_score(truth, predictions, verbose=0)
        overall = {
            "CIDEr": cider,
            **{f"BLEU-{order}": value for order, value in enumerate(bleu, 1)},
            "METEOR": self._score_meteor(tokenized) if meteor and self._has_meteor else None,
            "ROUGE-L": Rouge().compute_score(truth, predictions)[0],
        }
        known = {name: 100 * float(value) for name, value in overall.items() if value is not None}
        return Scores(known, 100 * per_image, self.tokenizer)

    def cider(self, captions: Sequence[str]) -> np.ndarray:
        """Return each image's CIDEr as `score` does, but much faster, by the vectorised implementation."""
        metric, references = self._fast_cider
        return 100 * metric.score([text.split() for text in self._tokenize(captions)], references)

    @cached_property
    def _fast_cider(self) -> tuple[CiderD, list[list[list[str]]]]:
        references = [[text.split() for text in group] for group in self._references]
        return CiderD(references), references

    def _tokenize(self, captions: Sequence[str]) -> list[str]:
        if len(captions) != len(self._references):
            raise ValueError(f"got {len(captions)} captions for {len(self._references)} images")
        captions = list(map(without_gaps, captions))
        if self._tag_separator:
            return _tag_tokenize(captions)
        captions = [settle_i(text, self._turkish) for text in captions]
        return _mixed_tokenize(captions) if self.tokenizer == PTB else _plain_tokenize(captions)

    def _score_meteor(self, tokenized: list[str]) -> float | None:
        if self._meteor is None:
            self._meteor = Meteor()
            weakref.finalize(self, self._meteor.close)
        try:
            return self._meteor.score(tokenized, self._references)
        except JavaError as error:
            log.warning("Leaving METEOR out: %s", error)
            self._has_meteor = False
            self.close()
            return None

    def close(self) -> None:
        if self._meteor:
            self._meteor.close()
            self._meteor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def score_captions(captions: Sequence[str], references: Sequence[Sequence[str]], meteor: bool = True) -> Scores:
    """Score one system: a caption and its references for each image."""
    with Scorer(references) as scorer:
        return scorer.score(captions, meteor)


def _tag_tokenize(texts: Sequence[str]) -> list[str]:
    """Make each tag one word, whichever mark parts them."""
    return [" ".join(fold(tag).replace(" ", "_") for tag in split_tags(text)) for text in texts]


def _tokenize_references(texts: list[str]) -> tuple[str, list[str]]:
    if sum(bool(_OTHER_SCRIPT.search(text)) for text in texts) > len(texts) / 2:
        # PTB would take a whole Chinese sentence for one word, and METEOR is set up for English.
        reason = "most references are not in Latin script"
    else:
        try:
            tokenized = _mixed_tokenize(texts)
            if others := sum(map(_defeats_ptb, texts)):
                log.warning("References in other scripts than Latin, which the plain tokenizer splits: %d", others)
            return PTB, tokenized
        except JavaError as error:
            reason = f"{error}; papers' scores need Java"
    log.warning("Scoring with the plain tokenizer instead of PTB, and without METEOR: %s", reason)
    return PLAIN, _plain_tokenize(texts)


def _defeats_ptb(text: str) -> bool:
    return not text.isascii() and (is_unspaced(text) or bool(_OTHER_WORD.search(text)))


def _mixed_tokenize(texts: Sequence[str]) -> list[str]:
    """Tokenise with PTB, except the texts in a script that it cannot split."""
    pairs = zip(texts, ptb_tokenize(texts), strict=True)
    return [" ".join(plain_words(text)) if _defeats_ptb(text) else tokens for text, tokens in pairs]


def _warn_of_shared_words(references: Sequence[Sequence[str]]) -> None:
    """Warn if some images would score 0 for any caption. CIDEr gives no weight to words that every image has."""
    words_by_image = [{word for text in group for word in text.split()} for group in references]
    shared = set.intersection(*words_by_image)
    if len(words_by_image) == 1:
        log.warning("CIDEr weighs words by how rare they are among the scored images, so one image alone scores 0")
    elif count := sum(words <= shared for words in words_by_image if shared):
        log.warning(
            "Warning: CIDEr gives nothing for words that every image's references share, and %d of the %d images have "
            "no others. Read BLEU or ROUGE-L here",
            count,
            len(words_by_image),
        )


def _plain_tokenize(texts: Sequence[str]) -> list[str]:
    return [" ".join(plain_words(text)) for text in texts]


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def paired_bootstrap(
    scores: ArrayLike, baseline: ArrayLike, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> Interval:
    """The mean of `scores - baseline`, which score the same images, and its percentile interval over those images."""
    ours, theirs = np.asarray(scores, np.float64), np.asarray(baseline, np.float64)
    if ours.ndim != 1 or ours.shape != theirs.shape or not len(ours):
        raise ValueError(f"expected two scores for each image, but got shapes {ours.shape} and {theirs.shape}")
    gains, rng = ours - theirs, np.random.default_rng(seed)
    means = [gains[rng.integers(len(gains), size=len(gains))].mean() for _ in range(resamples)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(float(gains.mean()), float(low), float(high))


def paired_p_value(scores: ArrayLike, baseline: ArrayLike, resamples: int = 10_000, seed: int = 0) -> float:
    """The two-sided p-value of their mean difference, by swapping the two systems at random on each image."""
    gains, rng = np.subtract(scores, baseline, dtype=np.float64), np.random.default_rng(seed)
    totals = np.array([gains @ rng.choice((-1, 1), len(gains)) for _ in range(resamples)])
    as_large = np.abs(totals) >= abs(gains.sum()) * (1 - 1e-9)  # a sum in another order may differ in its last digits
    return float((as_large.sum() + 1) / (resamples + 1))
