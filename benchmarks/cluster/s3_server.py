"""A real S3 server on this machine: SeaweedFS, whose `weed` must be on the PATH."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "memcap-test"
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


class S3Server:
    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        self.folder, self.host = folder, host
        with ExitStack() as stack:
            self.ports = {
                name: stack.enter_context(socket.create_server((host, 0))).getsockname()[1] for name in _PORTS
            }
        self.url = f"http://{host}:{self.ports['s3.port']}"
        # With all of these set, the AWS libraries have nothing to look up: no metadata address, and no bucket's region.
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "no_proxy": "*",
        }

    def start(self) -> None:
        """Start it, on the data that it had before if any, and wait until it stores an object."""
        self.folder.mkdir(parents=True, exist_ok=True)
        options = self.ports | {
            "dir": self.folder,
            "ip": self.host,
            "ip.bind": self.host,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 2000,
            "master.electionTimeout": "1s",
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
        }
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self._own_environment(), stdout=log, stderr=log
            )
        config = Config(retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required")
        client = boto3.Session("testing", "testing", region_name="us-east-1").client(
            "s3", endpoint_url=self.url, config=config
        )
        deadline = time.monotonic() + 90
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key=".ready", Body=b"ready" * 1000)
                return
            except (BotoCoreError, ClientError):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise RuntimeError(
                        f"SeaweedFS did not start: {(self.folder / 'log').read_text()[-2000:]}"
                    ) from None
                time.sleep(0.2)

    def _own_environment(self) -> dict[str, str]:
        """It takes its one user from the AWS variables, and looks for settings in its home."""
        return {**os.environ, **self.environment, "HOME": str(self.folder)}

    def stop(self) -> None:
        """Kill it, as a crash would."""
        self.process.kill()
        self.process.wait()
