"""One MLflow run for each job. A slow or dead tracker never fails a job, and holds it up only at its start and end.

Parameters, metrics and tags go through MLflow's asynchronous logging. It has none for tables and files, so each of
those is sent by a thread of its own, and its failure affects nothing else.
"""

import json
import logging
import os
import posixpath
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from memcap_ray.core.errors import MemcapError
from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where
from memcap_ray.data.dataset import Dataset

TIMEOUT_SECONDS = 60.0
"""The longest wait to connect, and to flush. Creating a new SQLite store on a busy machine can take half of it."""

_QUOTING_ARTIFACTS = {"samples.json": '{"columns": [], "data": []}', "report.json": "{}", "report.html": "Erased."}
"""The files that quote captions, and what erasing replaces each by. Only earlier releases logged the report."""
_SQLITE = "sqlite:///"
# Variables that the user has set win. MLflow's own defaults retry a dead server for minutes.
_QUICK_REQUESTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}
_MLFLOW_DEFAULTS = {
    **_QUICK_REQUESTS,
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # it would print every failed batch, with the server's password
    # Python waits for MLflow's backlog at exit. With one request in 2 s, a server that times out builds up none.
    "MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS": "2",
}
_defaulted: set[str] = set()
"""The variables that memcap set, and not the user."""


def tracking_uri() -> str:
    """`MLFLOW_TRACKING_URI`, or else the user's own SQLite store. Absolute, since workers run in other folders."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{data / 'memcap' / 'mlflow.db'}"
    return f"{_SQLITE}{Location(uri.removeprefix(_SQLITE))}" if uri.startswith(_SQLITE) else uri


class Tracker:
    """`with Tracker.start(...) as tracker:` creates a job's run, and ends it as FINISHED, FAILED or KILLED.

    A pickled copy logs into the same run. Use `with copy:` or `copy.flush()` in the worker, since Ray may end its
    process at once: that sends what is pending and leaves the run open.
    """

    def __init__(self, uri: str, run_id: str | None = None) -> None:
        self.uri = uri
        self.run_id = run_id
        """None if the run could not be created, and then nothing is logged."""
        self._client: Any = None
        self._connection: Future[None] | None = None
        self._pending: set[Future[None]] = set()
        self._table_lock = threading.Lock()
        self._owns_run = False
        self.problem: str | None = None
        """Why the first record that was lost could not be sent."""

    @classmethod
    def start(cls, job_name: str, config: Mapping[str, Any], folder: Where) -> Self:
        """Create the run. `config` becomes its parameters, under dotted keys. `folder` is where the job writes."""
        tracker, location = cls(tracking_uri()), Location(folder)
        tracker._owns_run = True
        if tracker.uri.startswith(_SQLITE):
            log.info("To see this run: mlflow ui --backend-store-uri %s", shlex.quote(tracker.uri))
        else:
            log.info("Tracking this run at %s", without_password(tracker.uri))
        try:
            tracker._connect(
                run_name=f"{job_name} {location.name}", tags={"job": job_name, "folder": str(location), **_code_tags()}
            )
            tracker._log_batch("params", "Param", dict(_flatten(config)))
        except BaseException as error:  # a signal, before the caller's `with` can see it
            tracker.__exit__(type(error), error, None)
            raise
        return tracker

    @property
    def is_local(self) -> bool:
        """Whether the store is a file, which other machines do not see."""
        return self.uri.startswith((_SQLITE, "file:")) or "://" not in self.uri

    def metrics(self, values: Mapping[str, float], step: int | None = None) -> None:
        numbers = {key: float(value) for key, value in values.items()}
        self._log_batch("metrics", "Metric", numbers, int(time.time() * 1000), int(step or 0))

    def tags(self, values: Mapping[str, object]) -> None:
        """Record facts about the run, such as where its model and bank are."""
        self._log_batch("tags", "RunTag", {key: str(value) for key, value in values.items()})

    def dataset(self, dataset: Dataset, context: str) -> None:
        """Record a dataset as an input of the run. `context` says what it is for, such as training."""
        if not self._connected():
            return
        entities, manifest, where = import_mlflow().entities, dataset.manifest, dataset.location
        described = entities.Dataset(
            name=dataset.name,
            digest=manifest.fingerprint,
            source_type="local" if where.is_local else where.uri.partition("://")[0],
            source=json.dumps({"uri": where.uri}),
            profile=json.dumps({"num_rows": dataset.count(), "splits": manifest.splits, "captions": manifest.captions}),
        )
        inputs = [entities.DatasetInput(described, [entities.InputTag("mlflow.data.context", context)])]
        self._in_background(lambda: self._client.log_inputs(self.run_id, inputs))

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows to the run's table `name`.json."""
        columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}

        def upload() -> None:
            with self._table_lock:  # MLflow reads the table and the run's list of tables, then writes them back
                self._client.log_table(self.run_id, columns, f"{name.removesuffix('.json')}.json")

        if columns and self._connected():
            self._in_background(upload)

    def artifact(self, file: Where) -> None:
        """Attach a small file, such as a report. It is read now, so the caller may delete it."""
        name, data = Location(file).name, Location(file).read_bytes()

        def upload() -> None:
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / name).write_bytes(data)
                self._client.log_artifact(self.run_id, str(Path(folder) / name))

        if self._connected():
            self._in_background(upload)

    def flush(self) -> None:
        """Wait until every record has been sent or has failed, for at most `TIMEOUT_SECONDS`."""
        if wait(self._pending.copy(), TIMEOUT_SECONDS).not_done:
            self._warn("it did not answer in time")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        status = "FAILED" if kind else "FINISHED"
        if isinstance(error, KeyboardInterrupt | SystemExit):
            status = "KILLED"

        def end_run(connection: Future[None]) -> None:
            connection.result()
            if self.run_id:
                self._client.set_terminated(self.run_id, status)  # which first sends MLflow's queue

        if self._owns_run and (connection := self._connection):
            self._in_background(lambda: end_run(connection))
        try:
            self.flush()
        except KeyboardInterrupt:  # the run must still end
            self.flush()
            raise

    def __reduce__(self) -> tuple[type[Self], tuple[str, str | None]]:
        return type(self), (self.uri, self.run_id)

    def _connect(self, **new_run: Any) -> None:
        """Open the store and, given its name and tags, create the run."""
        mlflow = import_mlflow()  # not in the thread: two threads that import the same libraries can deadlock

        def connect() -> None:
            self._client = mlflow.MlflowClient(self.uri)
            if new_run:
                self.run_id = self._client.create_run(self._experiment_id(), **new_run).info.run_id

        self._connection = self._in_background(connect)
        self.flush()

    def _connected(self) -> bool:
        """Whether records can be sent. A worker's copy connects when it first logs."""
        if self.run_id and not self._connection:
            self._connect()
        return bool(self.run_id and self._client)

    def _experiment_id(self) -> str:
        """Return the experiment that MLflow's variables name, or else memcap's. A new name is created."""
        name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        experiment = self._client.get_experiment(number) if number else self._experiment_named(name or "memcap")
        if name and experiment.name != name:
            raise MemcapError(
                f"MLFLOW_EXPERIMENT_ID={number} is {experiment.name!r}, and not MLFLOW_EXPERIMENT_NAME={name}"
            )
        if experiment.lifecycle_stage == "deleted":
            raise MemcapError(
                f"the experiment {experiment.name!r} has been deleted: run `mlflow experiments restore "
                f"--experiment-id {experiment.experiment_id}`, or name another in MLFLOW_EXPERIMENT_NAME"
            )
        return str(experiment.experiment_id)

    def _experiment_named(self, name: str) -> Any:
        if not self._client.get_experiment_by_name(name):
            # MLflow would put a local store's files under whichever folder the job ran in.
            local = self.uri.startswith(_SQLITE)
            files = (Path(self.uri.removeprefix(_SQLITE)).parent / "artifacts").as_uri() if local else None
            try:
                self._client.create_experiment(name, files)
            except Exception:
                if not self._client.get_experiment_by_name(name):  # another job may have just created it
                    raise
        return self._client.get_experiment_by_name(name)

    def _log_batch(self, argument: str, entity: str, values: Mapping[str, object], *fields: int) -> None:
        if not values or not self._connected():
            return
        kind = getattr(import_mlflow().entities, entity)
        batch = {argument: [kind(_valid_key(key), value, *fields) for key, value in values.items()]}
        try:
            self._in_background(self._client.log_batch(self.run_id, **batch, synchronous=False).wait)
        except Exception as error:
            self._warn(error)

    def _in_background(self, call: Callable[[], object]) -> Future[None]:
        """Run a call that may block or fail. An executor would not do: Python waits for its threads at exit."""
        finished: Future[None] = Future()

        def run() -> None:
            try:
                call()
            except Exception as error:  # MLflow passes on whatever its database, HTTP and storage libraries raise
                self._warn(error)
            finally:
                self._pending.discard(finished)
                finished.set_result(None)

        self._pending.add(finished)
        threading.Thread(target=run, name="memcap-tracker", daemon=True).start()
        return finished

    def _warn(self, cause: object) -> None:
        if self.problem is None:
            self.problem = without_password(" ".join(str(cause).split()))[:300]
            message = "Cannot log to MLflow at %s; the job goes on, but records will be missing (%s)"
            log.warning(message, without_password(self.uri), self.problem)


def erase_samples(uri: str, banks: Sequence[str]) -> list[str]:
    """Empty the files that quote captions, in every run that used a bank at one of these places. Return their names."""
    if uri.startswith(_SQLITE) and not Path(uri.removeprefix(_SQLITE)).exists():
        return []
    mlflow, erased = import_mlflow(), []
    try:
        client, deleted_too = mlflow.MlflowClient(uri), mlflow.entities.ViewType.ALL
        experiments = [experiment.experiment_id for experiment in client.search_experiments(deleted_too)]
        page = client.search_runs(experiments, "tags.memory LIKE '%'", deleted_too)
        while True:
            for run in (run for run in page if run.data.tags["memory"] in banks):
                for file in client.list_artifacts(run.info.run_id):
                    if (empty := _QUOTING_ARTIFACTS.get(file.path)) and file.file_size != len(empty):
                        client.log_text(run.info.run_id, empty, file.path)
                        erased.append(f"{run.info.artifact_uri}/{file.path}")
            if not page.token:
                return erased
            page = client.search_runs(experiments, "tags.memory LIKE '%'", deleted_too, page_token=page.token)
    except Exception as error:  # MLflow passes on whatever its database, HTTP and storage libraries raise
        raise MemcapError(without_password(" ".join(str(error).split()))[:300]) from None


def _code_tags() -> dict[str, str]:
    """Return memcap's version and commit, and the commit of the working folder, whose configs a run may use."""
    package, checkout = metadata.distribution("memcap"), Path(__file__).parents[1]
    installed = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    own = _git_commit(checkout) if (checkout / ".git").exists() else installed
    tags = {"memcap.version": package.version, "memcap.commit": own}
    tags["mlflow.source.git.commit"] = _git_commit(Path()) or own
    return {key: value for key, value in tags.items() if value}


def _git_commit(folder: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):  # no git, or no repository
        return subprocess.check_output(
            ["git", "-C", folder, "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL, timeout=5
        ).strip()
    return None


def import_mlflow() -> Any:
    unset = {name: value for name, value in _MLFLOW_DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset)
    _defaulted.update(unset)
    import mlflow

    logging.getLogger("alembic").setLevel(logging.WARNING)
    return mlflow


@contextmanager
def patient_requests() -> Iterator[None]:
    """Give requests MLflow's own timeout and retries inside the block, as the upload of a model needs."""
    variables = import_mlflow().environment_variables
    lifted = {name: os.environ[name] for name in _QUICK_REQUESTS if name in _defaulted}
    os.environ.update({name: str(getattr(variables, name).default) for name in lifted})
    try:
        yield
    finally:
        os.environ.update(lifted)


def _valid_key(key: str) -> str:
    """Make a key a short, plain, relative path. MLflow refuses a whole batch for one such as recall@16."""
    return posixpath.normpath("/" + re.sub(r"[^\w/.\- ]", "_", key)[:250]).lstrip("./")


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)
