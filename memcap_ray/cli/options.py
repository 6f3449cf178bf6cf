"""The arguments and options that several commands share."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memcap_ray.core.devices import DEVICE_VARIABLE, named_device

if TYPE_CHECKING:
    from memcap_ray.runtime import Runtime


def _durable(folder: str) -> str:
    from memcap_ray.core.storage import durable

    return str(durable(folder))


def runtime(precision: str | None = None) -> "Runtime":
    from memcap_ray.cluster.ray_runtime import RayRuntime  # torch takes seconds to import

    return RayRuntime(precision)


def _each_key_once(overrides: list[str] | None) -> list[str] | None:
    from memcap_ray.core.config import refuse_lost_overrides

    refuse_lost_overrides(overrides or ())
    return overrides


def _use_device(context: typer.Context, device: str | None) -> None:
    """Set the variable while the command runs, so that every stage and worker of it sees the choice."""
    if not device:
        return
    before = os.environ.get(DEVICE_VARIABLE, "")
    os.environ[DEVICE_VARIABLE] = named_device(device) or "auto"
    context.call_on_close(lambda: os.environ.update({DEVICE_VARIABLE: before}))


def column(help: str) -> Any:
    return typer.Option(metavar="NAME", help=help)


_MODEL = "A model's folder, hf:NAME or openai:NAME"

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a shipped config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="For example train.epochs=3.", callback=_each_key_once),
]
BankFolder = Annotated[str, typer.Argument(metavar="BANK", help="The bank's folder.", callback=_durable)]
ModelFolder = Annotated[str, typer.Option("--model", metavar="MODEL", help=f"{_MODEL}.")]
ModelOrDefault = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help=f"{_MODEL}. Default: the bank's, or SmolVLM."),
]
BanksModel = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=f"{_MODEL}. Default: the bank's.")]
Prompt = Annotated[str | None, typer.Option(help="What to ask an hf: or openai: model.")]
MemoryFolder = Annotated[str | None, typer.Option("--memory", metavar="BANK", help="A bank to decode with.")]
DataFolder = Annotated[str, typer.Option("--data", metavar="DATASET", help="An imported dataset's folder.")]
SplitName = Annotated[str, typer.Option("--split", help="train, val, test or all.")]
PrecisionOption = Annotated[
    str | None,
    typer.Option("--precision", help="auto, fp32, bf16 or int8. Default: MEMCAP_PRECISION, or auto."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", help="auto, cpu, cuda or cuda:N. Default: MEMCAP_DEVICE, or auto.", callback=_use_device),
]
NearestImages = Annotated[
    int | None,
    typer.Option(
        min=0, max=1024, help="Search the words of this many similar images, up to 1024; 0 is the whole bank."
    ),
]
Encoding = Annotated[str | None, typer.Option(help="Of the file's text, such as cp1252. Default: UTF-8.")]
TableImages = Annotated[str | None, typer.Option(metavar="DIR", help="The folder of the table's images.")]
ImageColumn = Annotated[str | None, column("The table's column of images, if it has an unusual name.")]
Sheet = Annotated[str | None, column("The workbook's sheet.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Beam = Annotated[int | None, typer.Option(help="Beam width; 1 is greedy. By default the model's own.")]
LengthPenalty = Annotated[float | None, typer.Option(help="Above 1 favours longer captions, and below 1 shorter.")]
MaxTokens = Annotated[int | None, typer.Option(help="Cut a caption off after this many tokens.")]
MaxSentences = Annotated[int | None, typer.Option(help="End a caption after this many sentences.")]
Unsure = Annotated[
    str | None, typer.Option(help="omit, mark or keep unsure words. A bank from `run auto` omits them by default.")
]
TrigramPenalty = Annotated[float | None, typer.Option(help="Penalty for each repeat of a trigram.")]


def chosen_model(model: str | None, memory: str | None, prompt: str | None = None) -> str:
    """Return the model to load: `model`, or else the bank's, or else the default, with the prompt if one is given."""
    from memcap_ray.models.config import DEFAULT_MODEL, with_prompt

    if memory and not model:
        from memcap_ray.memory.bank.store import Bank
        from memcap_ray.memory.reader import model_of  # torch and FAISS take seconds to import

        model = model_of(Bank(memory))
    source = model or DEFAULT_MODEL
    return source if prompt is None else with_prompt(source, prompt)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def print_json(value: object) -> None:
    print(json.dumps(value, ensure_ascii=False), flush=True)


FactOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="What you know, such as brand=Puma. May be repeated.")
]


def facts_of(options: list[str] | None, bank: str | None) -> dict[str, str]:
    """Check each --fact against the bank's facts."""
    if not options:
        return {}
    from memcap_ray.core.errors import InputError
    from memcap_ray.memory.bank.store import Bank
    from memcap_ray.memory.facts import checked_facts, parsed_facts

    if bank is None:
        raise InputError("--fact needs a bank that has facts: add --memory")
    return checked_facts(parsed_facts(options), Bank(bank).manifest.facts)
