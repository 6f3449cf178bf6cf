"""Running the PTB tokenizer and METEOR, the two Java programs that pycocoevalcap ships, with its options.

Its own wrappers write into their install folder, follow the locale, and pair lines with the wrong images after a
carriage return, so the jars are run from here.
"""

import subprocess
import tempfile
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pycocoevalcap.meteor import meteor
from pycocoevalcap.tokenizer import ptbtokenizer

from memcap_ray.core.errors import MemcapError

# METEOR cannot read back its own numbers where the decimal mark is a comma, and Turkish lower-cases I to a dotless one.
_JAVA = ("java", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US")


class JavaError(MemcapError):
    """Java is missing, or one of the programs failed."""


def ptb_tokenize(texts: Sequence[str]) -> list[str]:
    """Each text as lower-case PTB tokens with spaces between them and no punctuation."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = [*_JAVA, "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    try:
        done = subprocess.run(command, input=b"".join(map(_line, texts)), capture_output=True, check=False)
    except OSError as error:
        raise JavaError(f"cannot run java: {error.strerror}") from None
    lines = done.stdout.decode(errors="replace").split("\n")[:-1]
    if done.returncode:
        raise JavaError(f"the PTB tokenizer failed: {_first_line(done.stderr or done.stdout)}")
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
