"""One MLflow run for each job. Logging only queues a record, so a slow or dead tracker never holds a job up."""

import atexit
import logging
import os
import re
import shlex
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from memcap_ray.core.progress import log
from memcap_ray.core.storage import Location, Where

RETRY_SECONDS = 30.0
FLUSH_SECONDS = 60.0
"""The longest wait for a tracker that works. One that is known to be down gets `LAST_TRY_SECONDS`."""
LAST_TRY_SECONDS = 2.0
MAX_QUEUED = 100_000

_SQLITE = "sqlite:///"
_JOB_TAG = "memcap.job_id"
# Variables that the user has set win. MLflow's own defaults retry a dead server for minutes.
_QUIET_AND_QUICK = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
}

Record = Callable[[Any, str], object]
"""Sends one thing, given an MLflow client and the run's id."""


def tracking_uri() -> str:
    """`MLFLOW_TRACKING_URI`, or else the user's own SQLite store. Absolute, since workers run in other folders."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{data / 'memcap' / 'mlflow.db'}"
    return f"{_SQLITE}{Location(uri.removeprefix(_SQLITE))}" if uri.startswith(_SQLITE) else uri


class Tracker:
    """`with Tracker.start(...) as tracker:` opens a job's run, and ends it as FINISHED or FAILED.

    A pickled copy logs into the same run. Use `with copy:` or `copy.flush()` in the worker, since Ray may end its
    process at once: that sends what is queued and leaves the run open.
    """

    def __init__(self, uri: str, experiment: str, job_id: str, run_id: str | None = None) -> None:
        self.uri = uri
        self._experiment, self._job_id, self._run_id = experiment, job_id, run_id
        self._opening: dict[str, Any] | None = None  # how to create the run; a copy has none, and looks it up
        self._queue: deque[Record] = deque()
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None
        self._client: Any = None
        self._failures = 0
        self._down = self._hurry = self._closed = self._warned = False

    @classmethod
    def start(cls, job_name: str, config: Mapping[str, Any], folder: Where) -> Self:
        """`config` becomes the run's parameters, under dotted keys. `folder` is where the job writes."""
        tracker = cls(tracking_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "memcap", uuid.uuid4().hex)
        location = Location(folder)
        tags = {_JOB_TAG: tracker._job_id, "job": job_name, "folder": str(location)}
        tracker._opening = {"run_name": f"{job_name} {location.name}", "start_time": _now(), "tags": tags}
        params = dict(_flatten(config))
        tracker._send(lambda client, run: client.log_batch(run, params=_entities("Param", params)))
        if tracker.uri.startswith(_SQLITE):
            log.info("To see this run: mlflow ui --backend-store-uri %s", shlex.quote(tracker.uri))
        else:
            log.info("Tracking this run at %s", _without_password(tracker.uri))
        return tracker

    @property
    def run_id(self) -> str | None:
        """Waits for the run to be created. None while the tracker is down."""
        with self._changed:
            self._changed.wait_for(lambda: self._run_id or self._down or not self._queue, FLUSH_SECONDS)
        return self._run_id

    def metrics(self, values: Mapping[str, float], step: int | None = None) -> None:
        numbers, fields = {key: float(value) for key, value in values.items()}, (_now(), int(step or 0))
        self._send(lambda client, run: client.log_batch(run, metrics=_entities("Metric", numbers, *fields)))

    def tags(self, values: Mapping[str, object]) -> None:
        """Facts about the run, such as where its model and bank are."""
        texts = {key: str(value) for key, value in values.items()}
        self._send(lambda client, run: client.log_batch(run, tags=_entities("RunTag", texts)))

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add rows to the run's table `name`.json."""
        columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
        if columns:
            self._send(lambda client, run: client.log_table(run, columns, f"{name.removesuffix('.json')}.json"))

    def artifact(self, file: Where) -> None:
        """Attach a small file, such as a report. It is read now, so the caller may delete it."""
        name, data = Location(file).name, Location(file).read_bytes()

        def upload(client: Any, run: str) -> None:
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / name).write_bytes(data)
                client.log_artifact(run, str(Path(folder) / name))

        self._send(upload)

    def flush(self) -> bool:
        """Wait until everything queued is sent, or one more attempt has failed. Return whether it was all sent."""
        with self._changed:
            failures, self._hurry = self._failures, True
            self._changed.notify_all()
            deadline = time.monotonic() + FLUSH_SECONDS
            self._changed.wait_for(lambda: not self._down or self._failures > failures, LAST_TRY_SECONDS)
            self._changed.wait_for(lambda: not self._queue or self._down, deadline - time.monotonic())
            self._hurry = False
            return not self._queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._opening is None:
            self.flush()
            return
        status = "KILLED" if isinstance(error, KeyboardInterrupt | SystemExit) else "FAILED" if kind else "FINISHED"
        ended = _now()
        self._send(lambda client, run: client.set_terminated(run, status, ended))
        if not self.flush():
            log.info("MLflow did not answer in time, so %d records of this run were not logged", len(self._queue))
        atexit.unregister(self.flush)
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, str, str | None]]:
        return type(self), (self.uri, self._experiment, self._job_id, self._run_id)

    def _send(self, record: Record) -> None:
        with self._changed:
            if self._sender is None:
                _import_mlflow()  # not in the thread: two threads that import the same libraries can deadlock
                self._sender = threading.Thread(target=self._drain, name="memcap-tracker", daemon=True)
                self._sender.start()
                atexit.register(self.flush)
            if len(self._queue) == MAX_QUEUED:
                del self._queue[1]  # the oldest that is not being sent
            self._queue.append(record)
            self._changed.notify_all()

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                record = self._queue[0]
            done = self._attempt(record)
            with self._changed:
                self._down = not done
                if done:
                    self._queue.popleft()
                    self._changed.notify_all()
                else:
                    self._failures += 1
                    self._hurry = False
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._hurry or self._closed, RETRY_SECONDS)

    def _attempt(self, record: Record) -> bool:
        """Return False if the record should be tried again later."""
        opened = False
        try:
            run_id = self._open()
            opened = True
            record(self._client, run_id)
        except Exception as error:  # MLflow passes on whatever its database, HTTP and storage libraries raise
            reason = _without_password(" ".join(str(error).split()))[:200]
            invalid = getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
            if opened and (invalid or isinstance(error, TypeError | ImportError)):
                log.warning("MLflow refused a record, which is skipped: %s", reason)
                return True
            if not self._warned:
                self._warned = True
                where = _without_password(self.uri)
                log.warning("Cannot log to MLflow at %s; the job goes on, and will try again (%s)", where, reason)
            return False
        return True

    def _open(self) -> str:
        self._client = self._client or _import_mlflow().MlflowClient(self.uri)
        if self._run_id is None:
            self._run_id = self._create() if self._opening else self._await_creation()
        return self._run_id

    def _create(self) -> str:
        experiment = self._client.get_experiment_by_name(self._experiment)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            # MLflow would put a local store's files under whichever folder the job ran in.
            local = self.uri.startswith(_SQLITE)
            files = (Path(self.uri.removeprefix(_SQLITE)).parent / "artifacts").as_uri() if local else None
            experiment_id = self._client.create_experiment(self._experiment, files)
        # An attempt that timed out may have created the run all the same.
        found = self._find() if self._failures else None
        return found or str(self._client.create_run(experiment_id, **self._opening or {}).info.run_id)

    def _await_creation(self) -> str:
        """A copy made before the run existed finds it by the job's id."""
        for _ in range(10):
            if found := self._find():
                return found
            time.sleep(0.5)
        raise LookupError("the job's run is not there yet; workers on other machines need a tracking server")

    def _find(self) -> str | None:
        experiment = self._client.get_experiment_by_name(self._experiment)
        query = f"tags.`{_JOB_TAG}` = '{self._job_id}'"
        runs = self._client.search_runs([experiment.experiment_id], query) if experiment else []
        return str(runs[0].info.run_id) if runs else None


def _import_mlflow() -> Any:
    for name, value in _QUIET_AND_QUICK.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("alembic").setLevel(logging.WARNING)
    return mlflow


def _entities(kind: str, values: Mapping[str, object], *fields: int) -> list[Any]:
    """MLflow refuses a whole batch for one odd character in a key, as in recall@16."""
    entity = getattr(_import_mlflow().entities, kind)
    return [entity(re.sub(r"[^\w/.\- ]", "_", key), value, *fields) for key, value in values.items()]


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)


def _without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def _now() -> int:
    return int(time.time() * 1000)
