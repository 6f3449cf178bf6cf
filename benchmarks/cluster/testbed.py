"""A Ray cluster of three nodes that share no files, on one Linux machine.

Each node has its own network, mount and process namespaces. It sees the machine's files read-only, as a container sees
its image, and writes only to a file system of its own. The nodes and an S3 server meet on a bridge with no way out.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.cluster.s3_server import S3Server

NETWORK, HUB = "10.99.0", "10.99.0.1"
CHECKOUT = Path(__file__).parents[2]
ISOLATE = [
    "unshare",
    *["--map-root-user"] * bool(os.geteuid()),
    "--net",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
"""Put before a command, it gives it a network of its own, and ends all that it started when it ends."""
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_worker_niceness": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",  # or `ray job submit` holds back the log of a job that goes on
}


def shell(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def report(part: str, result: str) -> None:
    """Print a row of the benchmark's table."""
    print(f"| `{part}` | {result} |")


def why_not() -> str | None:
    """Return why this machine cannot run the testbed, or None if it can."""
    try:
        shell("weed", "version")
        shell(
            *ISOLATE,
            "sh",
            "-c",
            "ip link add one type bridge && ip link add two type veth peer name three && nsenter -V",
        )
    except (OSError, subprocess.CalledProcessError) as error:
        return f"it needs SeaweedFS, iproute2, and leave to make namespaces: {getattr(error, 'stderr', None) or error}"
    return None


class Node:
    def __init__(self, name: str, number: int, disk: Path, environment: dict[str, str]) -> None:
        """`disk` is an empty folder, where the node mounts its own file system."""
        self.name, self.address, self.disk = name, f"{NETWORK}.{number}", disk
        self.environment = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ} | environment
        self.environment |= {"HOME": str(disk), "TMPDIR": str(disk), "RAY_TMPDIR": str(disk)}
        self.environment |= {"PYTHONPATH": str(CHECKOUT), "GLOO_SOCKET_IFNAME": "eth0", **QUIET}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{self.environment['PATH']}"
        self.ray_options: Sequence[object] = ()

    def boot(self) -> None:
        mounts = {
            shell("findmnt", "-no", "TARGET", "-T", place).split()[0]
            for place in ("/", CHECKOUT, sys.prefix, self.disk)
        }
        script = "; ".join(
            [
                "set -e",
                *(f"mount -o remount,bind,ro {mount}" for mount in mounts),
                f"mount -t tmpfs none {self.disk}; mount -t tmpfs none /dev/shm; hostname {self.name}",
                f"echo '{{}}' > {self.disk}/ray_bootstrap_config.yaml",  # or Ray probes cloud metadata addresses
                "echo up; while :; do sleep 3600 & wait; done",
            ]
        )
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._outer = subprocess.Popen([*unshare, "bash", "-c", script], stdout=subprocess.PIPE)
        assert self._outer.stdout and self._outer.stdout.readline() == b"up\n"
        [self._init] = psutil.Process(self._outer.pid).children()
        self._cable = f"v{secrets.token_hex(4)}"
        shell("ip", "link", "add", self._cable, "type", "veth", "peer", "name", "eth0", "netns", self._init.pid)
        shell("ip", "link", "set", self._cable, "master", "bridge0", "up")
        self.run("sh", "-c", f"ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up")

    def start(self, *command: object, **options: object) -> subprocess.Popen:
        enter = ["nsenter", "-t", self._init.pid, "--net", "--mount", "--uts", "--pid", f"--wdns={self.disk}"]
        return subprocess.Popen(list(map(str, [*enter, *command])), env=self.environment, text=True, **options)

    def run(self, *command: object) -> str:
        with tempfile.TemporaryFile("w+") as output:  # a daemon would hold a pipe open
            code = self.start(*command, stdout=output, stderr=output).wait()
            output.seek(0)
            if code:
                raise RuntimeError(f"{command} failed on {self.name}: {output.read()[-3000:]}")
            return output.read()

    def start_ray(self) -> None:
        options = "--node-ip-address", self.address, "--object-store-memory", 200 << 20, "--disable-usage-stats"
        self.run("ray", "start", *options, *self.ray_options)

    def runs(self, title: str) -> bool:
        """Whether one of Ray's workers on it has this in its title, which names the actor or task that it runs."""
        for process in self._init.children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    return True
        return False

    def kill(self) -> None:
        """Pull its cable, and then its plug: no other node is told, and its files are gone."""
        shell("ip", "link", "delete", self._cable)
        self._init.kill()
        self._outer.wait()


class Testbed:
    def __init__(self, folder: Path) -> None:
        self.folder, self.s3 = folder, S3Server(folder / "s3", HUB)
        shared = self.s3.environment | {"RAY_AUTH_TOKEN": secrets.token_hex(16), "MEMCAP_API_TOKEN": "secret"}
        (disk := folder / "node").mkdir()
        self.head, *self.workers = self.nodes = [
            Node(name, number, disk, shared) for number, name in enumerate(("head", "worker-a", "worker-b"), 10)
        ]
        self.head.ray_options = "--head", "--num-cpus", 0
        for worker in self.workers:
            worker.ray_options = "--address", f"{self.head.address}:6379", "--num-cpus", 1

    def submit(self, *command: object) -> subprocess.Popen:
        """Run a command by `ray job submit`. Its log is the process's output."""
        submit = "ray", "job", "submit", "--address", "http://127.0.0.1:8265", "--"
        return self.head.start(*submit, *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def replace(self, node: Node) -> None:
        """Bring a killed node back, empty."""
        node.boot()
        node.start_ray()


@contextmanager
def testbed(ray: bool, head_settings: Mapping[str, str]) -> Iterator[Testbed]:
    """Start the S3 server and the nodes. The calling program must have been started under `ISOLATE`."""
    if os.getpid() != 1:
        raise RuntimeError("the testbed changes the network, so it runs only in a namespace of its own")
    for step in ("link set lo up", "link add bridge0 type bridge", f"addr add {HUB}/24 dev bridge0"):
        shell("ip", *step.split())
    shell("ip", "link", "set", "bridge0", "up")
    with tempfile.TemporaryDirectory(prefix="mc", dir="/tmp", ignore_cleanup_errors=True) as folder:
        started, bed = time.monotonic(), Testbed(Path(folder))
        os.environ.update(bed.s3.environment | QUIET | {"MEMCAP_CACHE_DIR": f"{folder}/cache"})
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        os.environ.pop("RAY_ADDRESS", None)
        bed.head.environment |= head_settings
        bed.s3.start()
        for node in bed.nodes:
            node.boot()
            if ray:
                node.start_ray()
        print(f"The testbed is up after {time.monotonic() - started:.0f} s", file=sys.stderr)
        yield bed
        bed.s3.stop()
