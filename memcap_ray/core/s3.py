"""Whole objects in S3: atomic reads, uploads of any size, and conditional writes, none of which pyarrow offers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from memcap_ray.core.errors import InputError, StorageError

_MISSING = ("NoSuchKey", "NoSuchBucket", "404")
_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Stored(NamedTuple):
    data: bytes
    etag: str
    age: float
    """Seconds since it was written, by the server's clock alone."""


def endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def outage(uri: str, cause: object) -> StorageError:
    server = f"the S3 server at {endpoint()}" if uri.startswith("s3://") and endpoint() else "the storage service"
    return StorageError(f"{server} is not answering for {uri}: try again when it is back ({cause})")


def get(uri: str) -> Stored | None:
    """Read an object in one request, so that a write meanwhile cannot tear it. Return None if there is none."""
    with _request(uri, *_MISSING) as (client, key):
        answer = client.get_object(**key)
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return Stored(answer["Body"].read(), answer["ETag"], (now - answer["LastModified"]).total_seconds())
    return None


def is_versioned(uri: str) -> bool:
    """Return whether the object's bucket keeps its old versions."""
    with _request(uri, *_MISSING) as (client, key):
        return client.head_object(**key).get("VersionId", "null") != "null"
    return False


def download(uri: str, file: Any) -> bool:
    """Copy an object into an open file. Return whether it exists."""
    with _request(uri, *_MISSING) as (client, key):
        for chunk in client.get_object(**key)["Body"].iter_chunks(1 << 22):
            file.write(chunk)
        return True
    return False


def put(uri: str, data: bytes) -> None:
    with _request(uri) as (client, key):
        client.put_object(**key, Body=data)


def upload(uri: str, file: Path) -> None:
    """Store a file of any size. A large one goes in parts, and appears only when the last has arrived."""
    with _request(uri) as (client, key), file.open("rb") as source:
        client.upload_fileobj(source, **key)


def delete(uri: str) -> None:
    with _request(uri, *_MISSING) as (client, key):
        client.delete_object(**key)


def put_if(uri: str, data: bytes, etag: str | None) -> str | None:
    """Write the object only if it still has this ETag or, given None, does not exist. Return its new ETag, or None."""
    with _request(uri, *_CONDITION_FAILED) as (client, key):
        return str(client.put_object(**key, Body=data, **{"IfMatch" if etag else "IfNoneMatch": etag or "*"})["ETag"])
    return None


@contextmanager
def _request(uri: str, *expected: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the client and the object's address. An error with an `expected` code ends the block quietly."""
    from botocore import exceptions

    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        yield _client(os.getpid(), endpoint()), {"Bucket": bucket, "Key": key}
    except exceptions.ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in expected:
            return
        if status >= 500 and code != "NotImplemented":
            raise outage(uri, error) from None
        raise PermissionError(f"the server refuses a request for {uri}: {error}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
        raise outage(uri, error) from None
    except exceptions.BotoCoreError as error:
        raise InputError(f"cannot use {uri}: {error}") from None


@lru_cache(1)
def _client(process: int, endpoint_url: str | None) -> Any:
    """One for each process, since a forked one must not share its parent's connections."""
    import boto3  # it takes a third of a second
    from botocore import UNSIGNED
    from botocore.config import Config

    logging.getLogger("botocore").setLevel(logging.WARNING)  # Ray Train shows its workers' every INFO line
    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # as pyarrow reads a public bucket
        connect_timeout=3,
        read_timeout=30,
        retries={"mode": "standard"},
        # Many S3 servers other than Amazon's refuse the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.client("s3", endpoint_url=endpoint_url, config=config)
