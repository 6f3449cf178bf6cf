"""Listing, reading and deleting in S3, with pyarrow's own S3 file system and a file in memory as the oracles."""

import io
import os
import random

import pyarrow as pa
import pytest
from pyarrow.fs import FileSelector, S3FileSystem

from memcap_ray.core import s3
from memcap_ray.core.errors import StorageError
from tests.s3_proxy import s3_error

FILES = ["a.jpg", "empty.txt", ".hidden", "Icon\r", "b/é 1%20+#?&.png", "b/c/d.png", "b.png", "marked/e.png"]
MARKERS = ["", "marked/", "vacant/"]


@pytest.fixture
def folder(bucket):
    for name in FILES:
        s3.put(f"{bucket}/folder/{name}", b"" if name == "empty.txt" else name.encode())
    for name in MARKERS:
        s3.put(f"{bucket}/folder/{name}", b"")
    (bucket / "folder-2/other.png").write_text("other")
    return bucket / "folder"


@pytest.fixture
def oracle(s3_server):
    return S3FileSystem(access_key="testing", secret_key="testing", region="us-east-1", endpoint_override=s3_server.url)


def described(infos):
    """A bulk job's journal knows an image by its size and time, so those must be as pyarrow gave them."""
    return {info.path: (info.type, info.is_file and (info.size, info.mtime_ns)) for info in infos}


@pytest.mark.parametrize("recursive", [False, True])
def test_a_listing_equals_pyarrows(folder, oracle, recursive):
    file_system, path = folder.resolve()
    selector = FileSelector(path, recursive=recursive)
    assert described(file_system.get_file_info(selector)) == described(oracle.get_file_info(selector))
    assert folder.walk() == sorted(set(FILES) - {".hidden"})


def test_what_is_at_a_path_equals_pyarrows_answer(folder, oracle):
    file_system, path = folder.resolve()
    paths = [f"{path}/{name}" for name in (*FILES, "b", "b/c", "marked", "vacant", "a", "none/none")]
    paths += [path, path.partition("/")[0], "no-such-bucket", "no-such-bucket/file"]
    assert described(file_system.get_file_info(paths)) == described(oracle.get_file_info(paths))
    with pytest.raises(FileNotFoundError):
        file_system.get_file_info(FileSelector(f"{path}/none"))


@pytest.mark.parametrize("recursive", [False, True])
def test_a_listing_goes_on_past_its_first_page(folder, recursive):
    whole = set(s3.list_folder(folder.uri, recursive))
    assert len(whole) > 4 and set(s3.list_folder(folder.uri, recursive, page_size=2)) == whole


def test_a_folder_is_deleted_where_a_bulk_delete_needs_an_md5(folder, bucket, s3_proxy):
    def wants_md5(request):
        is_bulk_delete = request.method == "POST" and "?delete" in request.path
        return s3_error(400, "MissingContentMD5") if is_bulk_delete and "Content-MD5" not in request.headers else None

    s3_proxy.intercept = wants_md5
    folder.delete()
    assert not folder.exists() and bucket.names() == ["folder-2"]
    assert bucket.walk() == ["folder-2/other.png"]


def test_a_folder_with_a_file_that_may_not_be_deleted_says_so(folder, s3_proxy):
    def protects(request):
        return s3_error(403, "AccessDenied") if request.method == "DELETE" and "d.png" in request.path else None

    s3_proxy.intercept = protects
    with pytest.raises(PermissionError, match=r"b/c/d\.png"):
        folder.delete()


def test_seeking_and_reading_equal_those_of_a_file_in_memory(bucket):
    data, chance = os.urandom(700_000), random.Random(0)
    (bucket / "file").write_bytes(data)
    with (bucket / "file").open() as remote, pa.BufferReader(data) as local:
        assert remote.size() == len(data)
        for _ in range(60):
            if chance.random() < 0.5:
                position = chance.choice([0, len(data), chance.randrange(len(data))])
                remote.seek(position)
                local.seek(position)
            size = chance.choice([0, 1, 5000, 300_000, None])
            assert (remote.read(size), remote.tell()) == (local.read(size), local.tell())


def test_pythons_own_readers_take_an_open_object(bucket):
    (bucket / "file").write_text("一\ntwo\n")
    with io.TextIOWrapper((bucket / "file").open(), "utf-8") as text:
        assert list(text) == ["一\n", "two\n"]
    with io.BufferedReader((bucket / "file").open()) as buffered:
        assert (buffered.seek(4), buffered.read()) == (4, b"two\n")


def test_small_reads_share_a_request_and_a_header_does_not_fetch_the_whole(bucket, s3_proxy):
    (bucket / "file").write_bytes(bytes(2 << 20))
    with (bucket / "file").open() as file:
        assert b"".join(file.read(100) for _ in range(100)) == bytes(10_000)
    assert [request.headers["Range"] for request in s3_proxy.requests if request.method == "GET"] == ["bytes=0-262143"]


def test_an_object_that_is_replaced_while_it_is_open_is_never_read_as_a_mix(bucket):
    (bucket / "file").write_bytes(b"a" * 600_000)
    with (bucket / "file").open() as file:
        assert file.read(1) == b"a"
        (bucket / "file").write_bytes(b"b" * 600_000)
        with pytest.raises(OSError, match="was replaced or deleted while it was being read"):
            file.read()


@pytest.mark.parametrize("breaks", [1, 100])
def test_a_broken_connection_is_tried_again_and_is_not_taken_for_a_damaged_table(bucket, s3_proxy, breaks):
    table = pa.table({"noise": [os.urandom(1000) for _ in range(1000)]})
    (bucket / "table").write_table(table)
    broken = []

    def cut_short(request):
        is_column = request.headers.get("Range", "").startswith("bytes=4-")  # pyarrow reads it in another thread
        if not is_column or len(broken) == breaks:
            return None
        response = s3_proxy.forward(request)
        response.body = response.body[:100]
        broken.append(request)
        return response

    s3_proxy.intercept = cut_short
    if breaks == 1:
        assert (bucket / "table").read_table() == table and broken
    else:
        with pytest.raises(StorageError, match="is not answering"):
            (bucket / "table").read_table()
