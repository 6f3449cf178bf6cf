"""The `memcap` command. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from memcap_ray.cli import caption, data, doctor, evaluate, memory, register, run, score, serve, teach
from memcap_ray.cli.repeats import NoRepeats
from memcap_ray.core.errors import InputError, MemcapError
from memcap_ray.core.progress import show_progress
from memcap_ray.core.systems import require_supported_system

_START_SECONDS = 5

app = typer.Typer(
    help="An image captioner that can be taught, corrected and asked for its evidence without retraining.",
    cls=NoRepeats,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    run.demo,
    run.run,
    run.extract,
    run.train,
    caption.caption,
    evaluate.evaluate,
    score.score,
    serve.serve,
    register.register,
    doctor.doctor,
):
    app.command()(command)
for edit in (teach.tune, teach.correct, teach.grow):
    memory.app.command()(edit)
memory.app.command("set")(teach.set_)
app.add_typer(data.app, name="data")
app.add_typer(memory.app, name="memory")
app.add_typer(run.study, name="study")


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"memcap {version('memcap')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    pass


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM unwind the command as Ctrl-C does, which ends its MLflow run and its cluster, then exit with 143.

    The exception is a KeyboardInterrupt because Ray's blocking calls pass that one on unchanged.
    """
    received = False

    def interrupt(*_: object) -> None:
        nonlocal received
        received = True
        if not isinstance(sys.exception(), KeyboardInterrupt):  # a second signal must not cut the clean-up short
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            print("memcap: stopped by SIGTERM", file=sys.stderr)
            sys.exit(128 + signal.SIGTERM)


def _start_quickly() -> None:
    """Pause the garbage collector while the libraries are imported, and skip its last pass at exit.

    It would walk their million objects again and again, which costs a fifth of a short command's time.
    """
    gc.disable()
    resume = threading.Timer(_START_SECONDS, gc.enable)
    resume.daemon = True
    resume.start()
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. Bad input exits with 2 and a failed job with 1, in both cases with one message."""
    if arguments is None:  # the process is this command's own
        _start_quickly()
    show_progress()
    try:
        require_supported_system()
        with _sigterm_as_interrupt():
            app(arguments, prog_name="memcap")
    except (MemcapError, OSError) as error:
        print(f"memcap: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | NotADirectoryError | FileExistsError) else 1)


def job(command: Sequence[str], default_config: str | None = None, with_data: str | None = None) -> None:
    """Run a command with a job script's arguments.

    If they name no config, it is `with_data` where they name the user's data, and otherwise `default_config`.
    """
    arguments = sys.argv[1:]
    if default_config and (not arguments or "=" in arguments[0]):
        names_data = any(argument.startswith(("data.source=", "data.dataset=")) for argument in arguments)
        arguments = [with_data if with_data and names_data else default_config, *arguments]
    main([*command, *arguments])
