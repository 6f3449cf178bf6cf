"""`memcap evaluate`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from memcap_ray.cli.options import (
    AsJson,
    BanksModel,
    Beam,
    DataFolder,
    DeviceOption,
    LengthPenalty,
    MaxSentences,
    MaxTokens,
    MemoryFolder,
    PrecisionOption,
    SplitName,
    TrigramPenalty,
    Unsure,
    chosen_model,
    given,
    print_json,
    runtime,
)


def evaluate(
    data: DataFolder,
    model: BanksModel = None,
    memory: MemoryFolder = None,
    split: SplitName = "test",
    as_json: AsJson = False,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="For the predictions. Default: evaluations/, beside the model or in runs/."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=2, help="Score a sample of this many images.")] = None,
    beam: Beam = None,
    trigram_penalty: TrigramPenalty = None,
    length_penalty: LengthPenalty = None,
    max_tokens: MaxTokens = None,
    max_sentences: MaxSentences = None,
    unsure: Unsure = None,
    meteor: Annotated[bool, typer.Option(help="METEOR takes about 20 s and 1.5 GB to start.")] = True,
    precision: PrecisionOption = None,
    device: DeviceOption = None,
) -> None:
    """Score a split with its controls and, given a bank, the memory's gain. Saves the captions as COCO results."""
    from urllib.parse import quote

    from memcap_ray.core.errors import InputError
    from memcap_ray.core.ownership import OwnFolder
    from memcap_ray.core.storage import Location, durable
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.evaluation import scoring
    from memcap_ray.evaluation.summary import score_text
    from memcap_ray.inference import decode_config, warn_of_settings
    from memcap_ray.memory.bank.outputs import OutputNote, note_output
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.reader import check_usable, load_model
    from memcap_ray.models.config import is_pretrained
    from memcap_ray.pipeline.erasing import log_samples
    from memcap_ray.pipeline.splits import open_memory, open_split
    from memcap_ray.tracking import Tracker

    if not (model or memory):
        raise InputError("say what to evaluate: --model MODEL, --memory BANK, or both")
    model = chosen_model(model, memory)
    dataset, where = Dataset(data), runtime(precision)
    try:
        dataset.count(split)
    except InputError as error:
        raise InputError(f"{error}. Choose one with --split") from None
    bank = Bank(memory) if memory else None
    loaded = load_model(model, bank, None, where.precision)
    changes = given(beam=beam, trigram_penalty=trigram_penalty, length_penalty=length_penalty)
    changes |= given(max_tokens=max_tokens, max_sentences=max_sentences, unsure=unsure)
    decode = decode_config(loaded, changes)
    if bank:
        check_usable(loaded, bank)
    warn_of_settings(loaded, changes, bank)
    scored = open_split(loaded, dataset, split, limit, where)
    home = Location("runs") if is_pretrained(model) else loaded.location.parent
    folder = durable(out or home / "evaluations" / quote(f"{dataset.name}-{split}", safe=""))
    OwnFolder(folder).check(scoring.PREDICTIONS)
    if bank:
        note_output(bank.location, OutputNote("scores", str(folder)))
    with Tracker.start("evaluate", {"split": split, "limit": limit, "decode": decode.model_dump()}, folder) as tracker:
        tracker.dataset(dataset, "evaluation")
        with open_memory(loaded, bank, [scored], where) if bank else nullcontext() as opened:
            evaluation = scoring.evaluate(loaded, scored, opened, decode, meteor, place=where.decode)
        evaluation.save_predictions(folder)
        places = given(model=loaded.source, dataset=dataset.location, memory=bank and bank.location)
        tracker.tags(places | {"predictions": evaluation.scores["predictions"]})
        tracker.metrics(scoring.flat_scores(evaluation.scores, f"{split}/"))
        log_samples(tracker, evaluation.samples(), bank)
    if as_json:
        print_json(evaluation.scores)
    else:
        print(f"{score_text(evaluation.scores)}\nPredictions: {evaluation.scores['predictions']}")
