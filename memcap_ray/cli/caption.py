"""`memcap caption`."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memcap_ray.cli.options import (
    AsJson,
    Beam,
    DeviceOption,
    Encoding,
    FactOption,
    ImageColumn,
    LengthPenalty,
    MaxSentences,
    MaxTokens,
    MemoryFolder,
    ModelOrDefault,
    PrecisionOption,
    Prompt,
    Sheet,
    TableImages,
    TrigramPenalty,
    Unsure,
    chosen_model,
    column,
    facts_of,
    given,
    print_json,
    runtime,
)
from memcap_ray.core.batches import batched
from memcap_ray.core.errors import InputError
from memcap_ray.core.progress import Progress, log
from memcap_ray.data.placeholders import GAP_MARK, is_unfinished

if TYPE_CHECKING:
    from memcap_ray.bulk.job import Summary
    from memcap_ray.bulk.tables import Table
    from memcap_ray.memory.consensus import Vote, Voter
    from memcap_ray.memory.evidence import Caption, Neighbour

_SHOWN_VOTERS = 5


def caption(
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH...", help="Images or folders of them; with --data, ids.")
    ] = None,
    model: ModelOrDefault = None,
    memory: MemoryFolder = None,
    prompt: Prompt = None,
    evidence: Annotated[bool, typer.Option("--evidence", help="Show why each word was chosen.")] = False,
    as_json: AsJson = False,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write a .parquet, .jsonl, .csv or .xlsx table. A rerun resumes."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="txt, xmp or xmp-short, beside each image; or coco or label-studio, into --out.")
    ] = None,
    existing: Annotated[
        str | None, typer.Option(help="Where a person has captioned an image: skip (the default), overwrite or append.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an --out that is not memcap's, or has other settings.")
    ] = False,
    data: Annotated[str | None, typer.Option(metavar="DATASET", help="Caption by id, from stored features.")] = None,
    beam: Beam = None,
    sample: Annotated[bool, typer.Option("--sample", help="Draw words at random, in place of beam search.")] = False,
    temperature: Annotated[float | None, typer.Option(help="For --sample.")] = None,
    seed: Annotated[int | None, typer.Option(help="For --sample.")] = None,
    trigram_penalty: TrigramPenalty = None,
    length_penalty: LengthPenalty = None,
    max_tokens: MaxTokens = None,
    max_sentences: MaxSentences = None,
    precision: PrecisionOption = None,
    device: DeviceOption = None,
    fact: FactOption = None,
    unsure: Unsure = None,
    prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Begin every caption with this.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A word or phrase that it must have.")
    ] = None,
    ban: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A word or phrase that it must not have.")
    ] = None,
    table: Annotated[str | None, typer.Option(metavar="FILE", help="Caption the images that this table lists.")] = None,
    images: TableImages = None,
    image_column: ImageColumn = None,
    prefix_column: Annotated[
        list[str] | None, column("The table's column with each image's prefix. Several are joined, in order.")
    ] = None,
    require_column: Annotated[
        list[str] | None, column("Its column of required words, parted by commas. May be repeated.")
    ] = None,
    ban_column: Annotated[
        list[str] | None, column("Its column of banned words, parted by commas. May be repeated.")
    ] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Caption images. One that cannot be read is reported, the others are captioned, and the exit status is 2."""
    from memcap_ray.core.config import validate
    from memcap_ray.decoding.config import DecodeConfig

    if not sample and (temperature is not None or seed is not None):
        raise InputError("--temperature and --seed are for sampling: add --sample")
    _check_output_flags(format, existing, out, overwrite, evidence)
    if data and (out is not None or format):
        raise InputError("--out and --format are for image files: with --data, add --json and redirect the output")
    columns = given(prefix=prefix_column, require=require_column, ban=ban_column)
    has_one_input = bool(paths) != (table is not None)
    if not has_one_input or (data and not paths):
        raise InputError("say what to caption: either images and folders (with --data, ids), or --table FILE")
    if table is None and (columns or images or image_column or encoding or sheet):
        raise InputError("--images, --encoding, --sheet and the column options are for a table: add --table")
    decode = given(
        beam=beam, sample=sample or None, temperature=temperature, seed=seed, trigram_penalty=trigram_penalty
    )
    decode |= given(length_penalty=length_penalty, max_tokens=max_tokens, max_sentences=max_sentences)
    decode |= given(prefix=prefix, require=require, ban=ban, unsure=unsure)
    validate(DecodeConfig, decode)
    facts = facts_of(fact, memory)
    wanted: Sequence[str] | Table = paths or []
    if table is not None:
        from memcap_ray.bulk.tables import read_table
        from memcap_ray.memory.bank.store import Bank

        known = Bank(memory).manifest.facts if memory else []
        wanted = read_table(table, images, columns, decode, image_column, encoding, sheet, known)
    if out is not None:
        from memcap_ray.bulk.exports import EXPORTS
        from memcap_ray.bulk.writers import table_writer

        # First, so that no model is downloaded for nothing.
        write = EXPORTS[format](wanted, out) if format else table_writer(wanted, out, evidence)
        from memcap_ray.bulk.job import caption_to_file

        source = chosen_model(model, memory, prompt)
        summary = caption_to_file(
            wanted, out, write, source, memory, decode, evidence, overwrite, runtime(precision), facts
        )
        _warn_of_flags(summary.unfamiliar, summary.truncated, summary.unsure)
        failed = _print_summary(summary, "kept from earlier runs", as_json)
    elif format:
        from memcap_ray.bulk.job import caption_to_sidecars

        source = chosen_model(model, memory, prompt)
        summary = caption_to_sidecars(
            wanted, format, existing or "skip", source, memory, decode, runtime(precision), facts
        )
        _warn_of_flags(summary.unfamiliar, summary.truncated, summary.unsure, ", which get no sidecar")
        failed = _print_summary(summary, "skipped", as_json)
    else:
        source = chosen_model(model, memory, prompt)
        results = _caption_here(wanted, data, source, memory, decode, facts, evidence, precision)
        failed = _print(results, evidence, as_json, wants_gaps=decode.get("unsure") == "mark")
    if failed:
        raise typer.Exit(2)


def _check_output_flags(
    format: str | None, existing: str | None, out: str | None, overwrite: bool, evidence: bool
) -> None:
    from memcap_ray.bulk.exports import EXPORTS
    from memcap_ray.bulk.sidecars import EXISTING, SIDECARS

    if format is not None and format not in SIDECARS | EXPORTS:
        formats = ", ".join(SIDECARS | EXPORTS)
        raise InputError(f"--format is one of {formats}, not {format!r}; a table's format is the suffix of --out")
    if format and evidence:
        raise InputError(f"--format {format} has no place for --evidence: write --out FILE.jsonl or FILE.parquet")
    if format in SIDECARS:
        if out is not None or overwrite:
            raise InputError(
                f"--format {format} writes beside each image: it takes --existing, not --out or --overwrite"
            )
        if existing not in (None, *EXISTING):
            raise InputError(f"--existing is skip, overwrite or append, not {existing!r}")
        return
    if existing:
        raise InputError("--existing is for --format txt or xmp; to replace the file that --out names, use --overwrite")
    if out is None and (overwrite or format):
        raise InputError(
            f"--{'overwrite' if overwrite else f'format {format}'} is for the file that --out names: add --out"
        )


def _print_summary(summary: "Summary", kept: str, as_json: bool) -> bool:
    """Print what a bulk job did, and return whether any image failed."""
    if as_json:
        print_json(asdict(summary))
    else:
        flags = {"unfamiliar": summary.unfamiliar, "cut off": summary.truncated, "too unsure": summary.unsure}
        flagged = "".join(f", {len(names)} {flag}" for flag, names in flags.items() if names)
        print(f"{summary.out}: {summary.captioned} captioned, {summary.kept} {kept}, {summary.errors} failed{flagged}")
    return summary.errors > 0


def _warn_of_flags(unfamiliar: list[str], truncated: list[str], unsure: list[str], consequence: str = "") -> None:
    advice = f"empty, or {GAP_MARK} for unsure words; --unsure mark shows every gap, and --unsure keep guesses"
    headings = {
        f"Unfamiliar images{consequence} (the memory holds nothing like them)": unfamiliar,
        "Captions that were cut off, and that a higher --max-tokens would let finish": truncated,
        f"Images of which too little is sure{consequence} ({advice})": unsure,
    }
    for heading, names in headings.items():
        if names:
            log.warning("%s: %d%s", heading, len(names), "".join(f"\n  {name}" for name in names))


def _caption_here(
    wanted: "Sequence[str] | Table",
    data: str | None,
    source: str,
    memory: str | None,
    decode: dict[str, Any],
    facts: dict[str, str],
    evidence: bool,
    precision: str | None,
) -> "Iterator[tuple[str, Caption | str]]":
    """Yield each file's result or, with `data`, each id's, as soon as its batch is done."""
    from memcap_ray.bulk.files import caption_files
    from memcap_ray.bulk.folders import image_files
    from memcap_ray.bulk.tables import Table
    from memcap_ray.inference import (
        caption_features,
        decode_config,
        files_together,
        stored_features,
        warn_of_settings,
    )
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.reader import MemoryReader, load_model, warn_if_weight_is_zero
    from memcap_ray.models.endpoint import metered

    paths, files = ([], wanted.files) if isinstance(wanted, Table) else (wanted, [])
    for path in [] if data else paths:
        files += sorted(image_files(path, deep=False), key=lambda file: file.name)
    model = load_model(source, Bank(memory) if memory else None, None, precision)
    config = decode_config(model, decode)
    newest = MemoryReader.open(model, memory) if memory else None
    warn_of_settings(model, decode, newest().bank if newest else None)
    if newest and evidence:
        warn_if_weight_is_zero(newest().bank)
    names = list(paths) if data else [file.name for file in files]
    progress, remaining = Progress("Captioned", len(names)), iter(names)
    batches: Iterable[Any] = stored_features(model, data, paths) if data else batched(files, files_together(model))
    with metered(model.endpoint, "Captioning", len(names)):
        for batch in batches:
            current_memory = newest() if newest else None
            if data:
                batch = [replace(image, facts={**image.facts, **facts}) for image in batch]
                pairs = zip(caption_features(model, batch, config, current_memory, evidence), batch, strict=True)
                results = [str(result.as_error(image.source)) if result.failure else result for result, image in pairs]
            else:
                results = caption_files(model, batch, config, current_memory, evidence, facts)
            yield from ((next(remaining), result) for result in results)
            progress.advance(len(results))


def _print(results: "Iterable[tuple[str, Caption | str]]", evidence: bool, as_json: bool, wants_gaps: bool) -> bool:
    """Print the results, and return whether any image failed."""
    failed, unfamiliar, truncated, unsure = False, [], [], []
    for name, result in results:
        row = {"error": result} if isinstance(result, str) else result.to_dict(evidence)
        if isinstance(result, str):
            failed = True
            print(f"memcap: {result}", file=sys.stderr)
        if row.get("unfamiliar"):
            unfamiliar.append(name)
        if row.get("truncated"):
            truncated.append(name)
        if row.get("unsure") and is_unfinished(row["caption"], wants_gaps):
            unsure.append(name)
        if as_json:
            print_json({"image": name, **row})
        elif not isinstance(result, str):
            print(f"{name}\t{' '.join(result.caption.split())}" + (f"\n{evidence_text(result)}\n" if evidence else ""))
        sys.stdout.flush()
    _warn_of_flags(unfamiliar, truncated, unsure)
    return failed


def evidence_text(caption: "Caption") -> str:
    from memcap_ray.evaluation.summary import text_table

    rows = [["word", "p", "model", "memory", "weight"]]
    sources = ["nearest caption with this word", ""]
    for word in caption.words or ():
        for token in () if word.fact else word.tokens:
            name = word.word if len(word.tokens) == 1 else f"{word.word} [{token.token.strip()}]"
            rows.append([name, *(f"{value:.2f}" for value in (token.p, token.p_model, token.p_memory, token.weight))])
            nearest = next((neighbour for neighbour in token.neighbours if neighbour.token == token.token), None)
            sources.append(_cited(nearest) if nearest else "")
    lines = text_table(rows).splitlines()
    if any(sources[2:]):
        lines = [f"{line} {source}".rstrip() for line, source in zip(lines, sources, strict=True)]
    if pin := caption.pinned:
        lines.insert(0, f"Pinned by {pin.kind} {pin.id} (similarity {pin.similarity:.3f})")
    if caption.consensus:
        lines[:0] = _consensus_lines(caption.consensus, caption.caption)
    overall = f"Confidence {caption.confidence:.2f}" + (", unfamiliar" if caption.unfamiliar else "")
    return "\n".join([*_plain_reasons(caption), *lines, overall])


def _plain_reasons(caption: "Caption") -> list[str]:
    lines = []
    for word in () if caption.pinned else caption.words or ():
        if word.reason:
            lines.append(
                f"{word.word}: {word.reason}" + ("" if word.confidence is None else f" ({word.confidence:.0%} sure)")
            )
    for gap in caption.unsure or ():
        others = [filler for filler in gap.fillers if filler != gap.text]
        lines.append(
            f"Unsure: {gap.text} ({gap.confidence:.0%} sure)" + (f"; or {' / '.join(others)}" if others else "")
        )
    return [*lines, ""] if lines else []


def _cited(example: "Neighbour | Voter") -> str:
    note = " (text with no image)" if example.text_only else ""
    return f"{example.image_id}{note}: {textwrap.shorten(example.caption, 70)}"


def _consensus_lines(vote: "Vote", caption: str) -> list[str]:
    lines = [f"The nearest images chose this among the candidates (agreement {vote.agreement:.2f})"]
    if vote.first_choice != caption:
        lines.append(f"The method's first choice: {' '.join(vote.first_choice.split())}")
    for voter in vote.voters[:_SHOWN_VOTERS]:
        lines.append(f"  weight {voter.weight:.2f}, similarity {voter.similarity:.3f}, {_cited(voter)}")
    return lines
