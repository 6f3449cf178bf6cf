"""The commands that run a config: `run`, `train`, `extract`, `demo` and `study`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memcap_ray.cli.options import Config, Overrides, runtime
from memcap_ray.core.progress import log

if TYPE_CHECKING:
    from memcap_ray.core.storage import Location
    from memcap_ray.recipe import RunConfig

study = typer.Typer(help="Reproduce the papers' experiments.", no_args_is_help=True)


def _load(config: str | None, overrides: list[str] | None, unread: tuple[str, ...] = ()) -> "RunConfig":
    """Load a config, and warn of overrides that do nothing. The command has no use for the `unread` sections."""
    from memcap_ray.core.config import load_config
    from memcap_ray.recipe import RunConfig

    loaded = load_config(RunConfig, config, overrides or ())
    _warn_of_overrides(loaded, overrides, unread)
    if config and not loaded.out:
        return loaded.model_copy(update={"out": f"runs/{Path(config).stem}"})
    return loaded


def _warn_of_overrides(config: "RunConfig", overrides: list[str] | None, unread: tuple[str, ...] = ()) -> None:
    for key in (override.partition("=")[0] for override in overrides or ()):
        is_unread = key.partition(".")[0] in unread
        if why := ("in this command" if is_unread else config.why_unused(key)):
            log.warning("Warning: %s has no effect %s", key, why)


def _flags_to_load(out: "Location", bank: "Location | None") -> list[str]:
    return ["--memory", str(bank)] if bank else ["--model", str(out / "model")]


def _serve_command(out: "Location", bank: "Location | None") -> str:
    return shlex.join(["memcap", "serve", *_flags_to_load(out, bank)])


def run(config: Config, overrides: Overrides = None) -> None:
    """Import, extract, train, build and tune the memory, and evaluate. Stages that are done are skipped."""
    loaded = _load(config, overrides, ("study",))
    from memcap_ray.evaluation.summary import score_text
    from memcap_ray.pipeline import run as pipeline

    out, report = pipeline.run(loaded, runtime(loaded.precision))
    if loaded.model.kind == "auto":
        # The run has chosen the kind of model by now, so more overrides may turn out to have had no effect.
        chosen = loaded.model.model_copy(update={"kind": report["config"]["model"]["kind"]})
        not_yet_warned_of = [
            override
            for override in overrides or ()
            if not loaded.why_unused(override.partition("=")[0]) and "method" not in override
        ]
        _warn_of_overrides(loaded.model_copy(update={"model": chosen}), not_yet_warned_of)
    bank = out / "memory" if loaded.memory.enabled else None
    serve = _serve_command(out, bank)
    caption = shlex.join(["memcap", "caption", "FOLDER", *_flags_to_load(out, bank), "--out", "captions.csv"])
    print(f"{score_text(report)}\n\nReport: {out / 'report.html'}\nUse:    {caption}\nServe:  {serve}")


def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model with XE, SCST or both, and print its folder. Run it again to resume."""
    loaded = _load(config, overrides, ("memory", "evaluate", "study"))
    from memcap_ray.pipeline import run as pipeline

    print(pipeline.train(loaded, runtime(loaded.precision)).source)


def extract(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="An imported dataset's folder.")],
    overrides: Overrides = None,
    config: Annotated[
        str | None, typer.Option(help="The config whose encoder to use; by default DINOv2-small.")
    ] = None,
) -> None:
    """Extract the features that a dataset lacks, and print their folder."""
    from memcap_ray.data.dataset import Dataset
    from memcap_ray.encoders.config import backbone_alone, with_pixel_rule

    unread = ("out", "data", "train", "scst", "decode", "memory", "evaluate", "study")
    loaded, opened = _load(config, overrides, unread), Dataset(dataset)
    from memcap_ray.building import extraction
    from memcap_ray.models.store import captioner_encoder
    from memcap_ray.tracking import Tracker

    if loaded.model.kind == "pretrained":
        encoder = captioner_encoder(loaded.model.pretrained, backbone_alone(loaded.encoder))
    else:
        encoder = loaded.encoder
    encoder = with_pixel_rule(encoder, opened)
    settings = {"encoder": encoder.model_dump(mode="json")}
    with Tracker.start("extract", settings, opened.location) as tracker:
        tracker.dataset(opened, "extraction")
        store = extraction.extract(opened, encoder, runtime=runtime(loaded.precision))
        tracker.tags({"dataset": opened.location, "features": store.location})
        tracker.metrics({"images": len(store.addresses)})
    print(store.location)


def demo(out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = "runs/demo") -> None:
    """Go through every stage on built-in scenes, then teach the model a new shape by memory alone."""
    from memcap_ray.cli.caption import evidence_text
    from memcap_ray.evaluation.summary import score_text
    from memcap_ray.pipeline import demo as pipeline

    result = pipeline.demo(out, runtime())
    print(f"\n{score_text(result.report)}\nReport: {result.out / 'report.html'}\n")
    print(
        f"The model never saw a {pipeline.NEW_SHAPE}. With the same weights and a bank of them ({result.new_bank}), it "
        f"gets the shape, colour and place right for {result.covered_after:.0%} of new ones; alone, for "
        f"{result.covered_before:.0%}."
    )
    for sample in result.samples:
        print(f"\n{sample.image}\nNo memory:   {sample.alone}\nWith memory: {sample.with_memory.caption}")
    print(evidence_text(result.samples[-1].with_memory))
    print(f"\nServe it:\n  {_serve_command(result.out, result.new_bank)}")
    print(f"  curl -F {shlex.quote(f'image=@{result.samples[-1].image}')} http://127.0.0.1:8000/v1/caption")


@study.command()
def ablation(config: Config, overrides: Overrides = None) -> None:
    """IMAP's Table 2: its variants over several seeds, after XE and after SCST."""
    loaded = _load(config, overrides)
    from memcap_ray.pipeline import studies

    print(studies.ablation(loaded, runtime(loaded.precision)))


@study.command("memory-scale")
def memory_scale(config: Config, overrides: Overrides = None) -> None:
    """Fei's scale experiment: the score against the bank's size, with one frozen model."""
    loaded = _load(config, overrides)
    from memcap_ray.pipeline import studies

    print(studies.memory_scale(loaded, runtime(loaded.precision)))
