"""`memcap caption`."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memcap_ray.cli.options import AsJson, Beam, MemoryFolder, ModelFolder, TrigramPenalty, given, print_json
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError

if TYPE_CHECKING:
    from memcap_ray.captioner import Captioner
    from memcap_ray.memory.evidence import Caption

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")


def caption(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Images or folders of them; with --data, ids.")],
    model: ModelFolder,
    memory: MemoryFolder = None,
    evidence: Annotated[bool, typer.Option("--evidence", help="Show why each word was chosen.")] = False,
    as_json: AsJson = False,
    data: Annotated[str | None, typer.Option(metavar="DATASET", help="Caption by id, from stored features.")] = None,
    beam: Beam = None,
    sample: Annotated[bool, typer.Option("--sample", help="Draw words at random, in place of beam search.")] = False,
    temperature: Annotated[float | None, typer.Option(help="For --sample.")] = None,
    seed: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    trigram_penalty: TrigramPenalty = None,
) -> None:
    """Caption images. One that cannot be read is reported, the others are captioned, and the exit status is 2."""
    if not sample and (temperature is not None or seed is not None):
        raise InputError("--temperature and --seed are for sampling: add --sample")
    from memcap_ray.captioner import Captioner

    captioner = Captioner.load(model, memory)
    decode = given(
        beam=beam, sample=sample or None, temperature=temperature, seed=seed, trigram_penalty=trigram_penalty
    )
    results: Iterator[tuple[str, Caption | InputError]]
    if data:
        results = zip(paths, captioner.explain_ids(data, paths, **decode), strict=True)
    else:
        results = _caption_files(captioner, _files(paths), evidence, decode)
    failed = False
    for name, result in results:
        if isinstance(result, InputError):
            failed = True
            print(f"memcap: {result}", file=sys.stderr)
            if as_json:
                print_json({"image": name, "error": str(result)})
        elif as_json:
            print_json({"image": name, **result.to_dict(evidence)})
        else:
            print(f"{name}\t{' '.join(result.caption.split())}" + (f"\n{evidence_text(result)}\n" if evidence else ""))
    if failed:
        raise typer.Exit(2)


def _files(paths: Sequence[str]) -> list[str]:
    from memcap_ray.core.storage import Location

    files = []
    for path in paths:
        if not Location(path).is_folder():
            files.append(path)
        elif names := [one.name for one in Location(path).children() if one.name.lower().endswith(_SUFFIXES)]:
            files += [f"{path.rstrip('/')}/{name}" for name in names]
        else:
            raise InputError(f"the folder {path} has no images ({', '.join(_SUFFIXES)})")
    return files


def _caption_files(
    captioner: "Captioner", files: Sequence[str], evidence: bool, decode: dict[str, Any]
) -> "Iterator[tuple[str, Caption | InputError]]":
    from memcap_ray.data.images import load_image

    for batch in batched(files, 16):
        images, errors = [], {}
        for file in batch:
            try:
                images.append(load_image(file))
            except InputError as error:
                errors[file] = error
        captions = iter(captioner._describe(images, evidence, decode))
        yield from ((file, errors.get(file) or next(captions)) for file in batch)


def evidence_text(caption: "Caption") -> str:
    from memcap_ray.evaluation.summary import text_table

    rows = [["word", "p", "model", "memory", "weight"]]
    sources = ["nearest caption with this word", ""]
    for word in caption.words or ():
        for token in word.tokens:
            rows.append(
                [word.word, *(f"{value:.2f}" for value in (token.p, token.p_model, token.p_memory, token.weight))]
            )
            nearest = next((one for one in token.neighbours if one.token == token.token), None)
            sources.append(f"{nearest.image_id}: {textwrap.shorten(nearest.caption, 70)}" if nearest else "")
    lines = text_table(rows).splitlines()
    if any(sources[2:]):
        lines = [f"{line} {source}".rstrip() for line, source in zip(lines, sources, strict=True)]
    if pin := caption.pinned:
        lines.insert(
            0, f"Pinned by correction {pin.id} (similarity {pin.similarity:.3f}, threshold {pin.threshold:.3f})"
        )
    return "\n".join(lines)
