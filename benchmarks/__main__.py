"""Run a benchmark, record its tables in `figures.json`, and put them in the docs.

    python -m benchmarks NAME [PART ...] [OPTION ...]

NAME is a module of this folder, and its `--help` lists its options. To run it without recording anything, use
`python -m benchmarks.NAME`.
"""

import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from pkgutil import iter_modules

from benchmarks import figures
from memcap_ray.core.cpu import cpu_name, thread_count

FOLDER = Path(__file__).parent


def is_benchmark(name: str) -> bool:
    script = FOLDER / f"{name}.py"
    return (FOLDER / name / "__main__.py").exists() or (script.exists() and "def main(" in script.read_text())


def public(argument: str) -> str:
    """Return an argument as the docs show it. A path of this machine becomes its last part, in capitals."""
    return Path(argument).name.upper() if Path(argument).is_absolute() else argument


def printed_by(name: str, arguments: list[str]) -> str:
    """Run a benchmark, passing its output on as it comes. If it fails, so does this program."""
    command, lines = [sys.executable, "-u", "-m", f"benchmarks.{name}", *arguments], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(process.returncode)
    return "".join(lines)


def main() -> None:
    names = [module.name for module in iter_modules([str(FOLDER)]) if module.name != "__main__"]
    names = list(filter(is_benchmark, names))
    name, *arguments = sys.argv[1:] or [""]
    if name not in names:
        sys.exit(f"{__doc__}\nThe benchmarks are {', '.join(names)}.")
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=FOLDER, text=True).strip()
    output = printed_by(name, arguments)
    if {"-h", "--help"} & set(arguments):
        return
    provenance = {
        "command": f"python -m benchmarks {shlex.join(map(public, [name, *arguments]))}",
        "commit": commit,
        "cpu": f"{cpu_name()}, {thread_count()} threads",
    }
    figures.record(" ".join([name, *takewhile(str.isidentifier, arguments)]), output, provenance)
    subprocess.run([sys.executable, "-m", "docs.generate"], cwd=FOLDER.parent, check=True)


if __name__ == "__main__":
    main()
