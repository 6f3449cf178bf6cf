"""The one client that makes every S3 request, and what its errors mean.

boto3 finds the endpoint, the region and the credentials as Amazon's own tools do: in the variables, or in a profile.
MLflow sends its artifacts through boto3 too, and so to the same server.

obstore would not do in its place (0.12): it reads no profile, it hangs in a forked process, and one key with a control
character, such as a Mac's `Icon\\r`, fails a whole listing.
"""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from memcap_ray.core.errors import InputError, StorageError

CONNECTIONS = 16
_CONFLICT_ATTEMPTS = 6
_TRANSIENT_STATUSES = (HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


@contextmanager
def request(uri: str, *expected: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the client and the object's address. An error with an `expected` code ends the block quietly."""
    from botocore import exceptions

    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        client = current_client()
    except (exceptions.BotoCoreError, ValueError) as error:  # a missing profile, say, or an endpoint that is no URL
        raise InputError(f"cannot use {uri}: {error}") from None
    server = f"the S3 server at {client.meta.endpoint_url}"
    outage = f"{server} is not answering for {uri}: try again when it is back"
    try:
        yield client, {"Bucket": bucket, "Key": key}
    except exceptions.ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in expected:
            return
        if status in _TRANSIENT_STATUSES or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED):
            raise StorageError(f"{outage} ({error})") from None
        raise PermissionError(f"{server} refuses a request for {uri}: {error}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
        raise StorageError(f"{outage} ({error})") from None
    except exceptions.BotoCoreError as error:
        raise InputError(f"cannot use {uri}: {error}") from None


def current_client() -> Any:
    """Return this process's client. A forked process gets a new one, and so does a change of the AWS variables."""
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    return _client(os.getpid(), variables)


@lru_cache(1)
def _client(process: int, variables: tuple[tuple[str, str], ...]) -> Any:
    """Make a client. The arguments serve only as the cache's key."""
    import boto3  # it takes a third of a second
    from botocore import UNSIGNED
    from botocore.config import Config

    logging.getLogger("botocore").setLevel(logging.WARNING)  # Ray Train shows its workers' every INFO line
    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # for a public bucket
        connect_timeout=3,
        read_timeout=30,
        max_pool_connections=CONNECTIONS,
        retries={"mode": "standard"},
        # Many S3 servers other than Amazon's refuse the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.client("s3", config=config)
    client.meta.events.register("needs-retry.s3", _delay_after_conflict)
    return client


def _delay_after_conflict(response: tuple[Any, Any] | None, attempts: int, **event: object) -> float | None:
    """Return the seconds to wait before sending a request again that got a 409, which boto3 would not retry.

    A 409 means that two requests for one object overlapped. It does not say that the other one succeeded.
    """
    if response and response[0].status_code == HTTPStatus.CONFLICT and attempts < _CONFLICT_ATTEMPTS:
        return random.uniform(0, 0.05 * 2**attempts)
    return None
