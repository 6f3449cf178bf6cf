"""Objects in S3: atomic reads, uploads of any size, conditional writes, listings and deletes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from memcap_ray.core.errors import NoConditionalWrites
from memcap_ray.core.s3_client import CONNECTIONS, request

_MISSING = ("NoSuchKey", "NoSuchBucket", "404")
_CONDITION_FAILED = ("PreconditionFailed", "NoSuchKey")
_READ_ATTEMPTS = 3


class StoredObject(NamedTuple):
    data: bytes
    etag: str
    age: float
    """Seconds since it was written, by the server's clock alone."""


class Head(NamedTuple):
    size: int
    modified: datetime
    etag: str
    is_versioned: bool
    """Whether its bucket keeps its old versions."""


class ListedObject(NamedTuple):
    """One line of a listing."""

    name: str
    """Its path within the listed folder."""
    size: int | None = None
    modified: datetime | None = None

    @property
    def is_folder(self) -> bool:
        return not self.name or self.name.endswith("/")


def get(uri: str, byte_range: range | None = None, limit: int | None = None) -> StoredObject | None:
    """Read an object in one request, so that a write meanwhile cannot tear it. Return None if there is none.

    One of more than `limit` bytes is refused before its body is read.
    """
    part = {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"} if byte_range else {}
    with request(uri, *_MISSING) as (client, address):
        answer, data = _get_with_body(client, address | part, limit)
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return StoredObject(data, answer["ETag"], (now - answer["LastModified"]).total_seconds())
    return None


def _get_with_body(
    client: Any, arguments: dict[str, str], limit: int | None, attempts: int = _READ_ATTEMPTS
) -> tuple[Any, bytes]:
    """Get an object, and retry if the connection breaks during its body. boto3 retries only until the headers."""
    from botocore.exceptions import HTTPClientError, IncompleteReadError

    answer = client.get_object(**arguments)
    if limit is not None and answer["ContentLength"] > limit:
        answer["Body"].close()
        raise OSError(f"it has more than {limit:,} bytes")
    try:
        return answer, answer["Body"].read()
    except (HTTPClientError, IncompleteReadError):
        if attempts == 1:
            raise
        return _get_with_body(client, arguments, limit, attempts - 1)


def head(uri: str) -> Head | None:
    with request(uri, *_MISSING) as (client, address):
        if address["Key"]:  # a bucket is no object
            answer = client.head_object(**address)
            is_versioned = answer.get("VersionId", "null") != "null"
            return Head(answer["ContentLength"], answer["LastModified"], answer["ETag"], is_versioned)
    return None


def download(uri: str, file: Any) -> bool:
    """Copy an object into an open file. Return whether it exists."""
    with request(uri, *_MISSING) as (client, address):
        for chunk in client.get_object(**address)["Body"].iter_chunks(1 << 22):
            file.write(chunk)
        return True
    return False


def put(uri: str, data: bytes) -> None:
    with request(uri) as (client, address):
        client.put_object(**address, Body=data)


def upload(uri: str, file: Path) -> None:
    """Store a file of any size. A large one goes in parts, and appears only when the last has arrived."""
    with request(uri) as (client, address), file.open("rb") as source:
        client.upload_fileobj(source, **address)


def put_if(uri: str, data: bytes, etag: str | None) -> str | None:
    """Write the object only if it still has this ETag or, given None, does not exist. Return its new ETag, or None."""
    condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
    with request(uri, *_CONDITION_FAILED) as (client, address):
        try:
            return str(client.put_object(**address, Body=data, **condition)["ETag"])
        except client.exceptions.ClientError as error:
            if error.response["Error"].get("Code") == "NotImplemented":
                raise NoConditionalWrites(
                    f"the server of {uri} has no conditional writes (If-Match and If-None-Match), which an edit "
                    "needs: upgrade it, or edit on a file system and copy the result there"
                ) from None
            raise
    return None


def delete(uri: str) -> None:
    with request(uri, *_MISSING) as (client, address):
        client.delete_object(**address)


def is_folder(uri: str) -> bool:
    """Return whether this is a bucket, or there is an object under it."""
    with request(uri, *_MISSING) as (client, address):
        if not address["Key"]:
            client.head_bucket(Bucket=address["Bucket"])
            return True
    return any(True for _ in list_folder(uri, recursive=True, page_size=1))


def list_folder(uri: str, recursive: bool, page_size: int = 1000) -> Iterator[ListedObject]:
    """Yield the objects at any depth, or else the folder's own objects and its subfolders.

    Some tools mark a folder with an empty object whose key ends with a slash. This folder's own has the name "".
    """
    with request(f"{uri}/", *_MISSING) as (client, address):
        prefix, delimiter = address["Key"], {} if recursive else {"Delimiter": "/"}
        pages = client.get_paginator("list_objects_v2").paginate(
            Bucket=address["Bucket"], Prefix=prefix, **delimiter, PaginationConfig={"PageSize": page_size}
        )
        for page in pages:
            for stored in page.get("Contents", ()):
                yield ListedObject(stored["Key"].removeprefix(prefix), stored["Size"], stored["LastModified"])
            for subfolder in page.get("CommonPrefixes", ()):
                yield ListedObject(subfolder["Prefix"].removeprefix(prefix))


def delete_folder(uri: str) -> None:
    """Delete a folder, with one request for each object. Servers disagree on the checksum that a bulk delete needs."""
    entries = list(list_folder(uri, recursive=True))
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(delete, (f"{uri}/{entry.name}" for entry in entries if not entry.is_folder)))
    # Besides the markers, this takes the emptied folders of a server that has real ones. The deepest go first.
    folders = {""}.union(*(folders_above(entry.name) for entry in entries))
    for folder in sorted(folders, reverse=True):
        delete(f"{uri}/{folder}")


def folders_above(name: str) -> list[str]:
    """Return "a/" and "a/b/" for "a/b/c", and for "a/b/" too."""
    return [name[: position + 1] for position, character in enumerate(name) if character == "/"]
