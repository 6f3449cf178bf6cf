"""A model with its bank as an MLflow pyfunc model: logging and registering one, and what MLflow calls to load it."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.decoding.config import CONSTRAINTS, DecodeConfig, phrases_in
from memcap_ray.decoding.constraints import TooLong
from memcap_ray.inference import caption_images, decode_config
from memcap_ray.memory.bank import commits, edits
from memcap_ray.memory.bank.outputs import OUTPUTS, OutputNote, note_output
from memcap_ray.memory.bank.store import Bank
from memcap_ray.memory.evidence import Caption
from memcap_ray.memory.reader import Memory, check_usable, load_model
from memcap_ray.memory.settings import Fact
from memcap_ray.models.folder import TRAINED_ON, VOCABULARY, WEIGHTS
from memcap_ray.models.store import Model
from memcap_ray.tracking import Tracker, import_mlflow, patient_requests, without_password

_OUTPUTS = {
    "caption": "string",
    "confidence": "double",
    "unfamiliar": "boolean",
    "truncated": "boolean",
    "error": "string",
}


class PyfuncCaptioner:
    def __init__(self, folder: Path) -> None:
        self._model = Model.load(folder / "model", device=None)
        self._memory = Memory.of(self._model, Bank(folder / "memory")) if (folder / "memory").exists() else None

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Caption a data frame's rows. A row that fails has an `error` and an empty caption, and fails no other."""
        records, results = model_input.to_dict("records"), {}
        alike: dict[DecodeConfig, list[int]] = {}
        for row, record in enumerate(records):
            try:
                alike.setdefault(decode_config(self._model, _constraints(record)), []).append(row)
            except InputError as error:
                results[row] = _outputs(error)
        for config, rows in alike.items():
            images = [bytes(records[row]["image"] or b"") for row in rows]
            facts = [{key: cell for key, cell in records[row].items() if isinstance(cell, str)} for row in rows]
            try:
                captions = caption_images(self._model, images, config, self._memory, facts=facts)
            except TooLong as error:
                captions = [error] * len(rows)
            results |= dict(zip(rows, map(_outputs, captions), strict=True))
        return type(model_input)([results[row] for row in range(len(records))], model_input.index, list(_OUTPUTS))


def _constraints(record: dict[str, Any]) -> dict[str, Any]:
    cells = {key: cell for key in CONSTRAINTS if isinstance(cell := record.get(key), str)}  # a gap is None or NaN
    return {key: cell if key == "prefix" else phrases_in(cell) for key, cell in cells.items()}


def _outputs(result: Caption | Exception) -> tuple[str, float, bool, bool, str]:
    if isinstance(result, Exception):
        return "", 0.0, False, False, str(result)
    return result.caption, result.confidence, result.unfamiliar, result.truncated, ""


def _load_pyfunc(data_path: str) -> PyfuncCaptioner:
    """MLflow calls this, by this name."""
    return PyfuncCaptioner(Path(data_path))


def register(name: str, source: str, memory: Where | None) -> str:
    """Log a copy of the model and of the bank's newest version, and register it. Return its models:/ URI."""
    bank = Bank(memory) if memory else None
    model = load_model(source, bank)
    if bank:
        check_usable(model, bank)
    for folder in _local_weights(model):
        log.warning("Warning: the registered model refers to %s, which must be there wherever it is loaded", folder)
    settings = {"name": name, "model": model.source, "memory": bank and bank.location}
    with tempfile.TemporaryDirectory() as scratch, Tracker.start("register", settings, memory or source) as tracker:
        if not tracker.run_id:
            where = without_password(tracker.uri)
            raise MemcapError(f"nothing was registered, since MLflow at {where} made no run: {tracker.problem}")
        data = Location(scratch) / "captioner"
        _copy_model(model, data / "model")
        tags = {"model_fingerprint": model.fingerprint}
        if bank:
            tags["bank_version"] = str(_copy_bank(bank.location, data / "memory"))
        tracker.tags(tags)
        code = shutil.copytree(
            Path(__file__).parent, Path(scratch) / "memcap_ray", ignore=shutil.ignore_patterns("__pycache__")
        )
        with patient_requests():
            uri = _log(name, data.path, code, tracker, tags, _signature(bank.manifest.facts if bank else []))
    if bank:
        note_output(bank.location, OutputNote("copy", f"{uri} at {without_password(tracker.uri)}"))
    return uri


def _log(name: str, data: Path, code: Path, tracker: Tracker, tags: dict[str, str], signature: Any) -> str:
    mlflow = import_mlflow()
    mlflow.set_tracking_uri(tracker.uri)
    try:
        # It would advise an input example, which it checks by loading the whole model again.
        with mlflow.start_run(tracker.run_id), warnings.catch_warnings(action="ignore", category=UserWarning):
            logged = mlflow.pyfunc.log_model(
                name="captioner",
                loader_module=__name__,
                data_path=str(data),
                code_paths=[str(code)],  # no package index has memcap, and one could have another of that name
                pip_requirements=list(_requirements()),
                signature=signature,
                metadata=tags,
            )
        version = mlflow.register_model(logged.model_uri, name, tags=tags).version
    except mlflow.MlflowException as error:
        kind = InputError if error.error_code == "INVALID_PARAMETER_VALUE" else MemcapError
        raise kind(f"MLflow did not register {name!r}: {without_password(error.message)}") from None
    return f"models:/{name}/{version}"


def _signature(facts: Sequence[Fact]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    optional = dict.fromkeys([*CONSTRAINTS, *(fact.name for fact in facts)])
    inputs = [ColSpec("binary", "image"), *(ColSpec("string", name, required=False) for name in optional)]
    return ModelSignature(Schema(inputs), Schema([ColSpec(kind, name) for name, kind in _OUTPUTS.items()]))


def _requirements() -> Iterator[str]:
    """Yield memcap's dependencies, each for the platforms that need it. Those installed here are pinned."""
    for requirement in map(Requirement, metadata.requires("memcap") or ()):
        if "extra" in str(requirement.marker):
            continue
        if not requirement.marker or requirement.marker.evaluate():
            with suppress(metadata.PackageNotFoundError):  # such as faiss-gpu, where faiss-cpu took its place
                requirement.specifier = SpecifierSet(f"=={metadata.version(requirement.name).partition('+')[0]}")
        yield str(requirement)


def _local_weights(model: Model) -> list[str]:
    encoder, config = model.manifest.encoder, model.manifest.architecture.model
    names = (encoder.backbone, encoder.detector, encoder.source, config.pretrained.name)
    return [name for name in names if name and Path(name).exists()]


def _copy_model(model: Model, target: Location) -> None:
    model.manifest.write(target)
    for name in (WEIGHTS, VOCABULARY, TRAINED_ON) if model.manifest.architecture.model.is_trained else ():
        if (file := model.location / name).exists():
            file.copy_to(target / name)


def _copy_bank(source: Location, target: Location) -> int:
    """Copy the newest version and return its number. Compacting the copy erases all that was removed or replaced."""
    with commits.locked(source) if commits.can_write(source) else nullcontext():
        for path in source.walk():
            if path.partition("/")[0] not in (commits.STAGING, commits.LOST_AND_FOUND, OUTPUTS):
                (source / path).copy_to(target / path)
    version = Bank(target).version
    edits.compact(target)
    return version
