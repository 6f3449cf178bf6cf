"""Parquet, with paths or with the images themselves, as Hugging Face data sets have them."""

from collections.abc import Iterator
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq

from memcap_ray.core.progress import log
from memcap_ray.data.annotations import AnnotationFile, Row
from memcap_ray.data.columns import Columns


def read_parquet(file: AnnotationFile) -> Iterator[Row]:
    try:
        with file.location.open() as stream:
            # Buffered, because one row group of images can be gigabytes.
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            schema = parquet.schema_arrow
            names = [schema.names[index] for index in Columns(file, "", schema.names).used]
            columns, numbers = Columns(file, "", names), count(1)
            log.info("Columns: %s", columns)
            kind = schema.field(names[columns.image or 0]).type
            embedded = pa.types.is_struct(kind) or "binary" in str(kind)
            for batch in parquet.iter_batches(32 if embedded else 4096, columns=names, use_threads=False):
                values = [batch[name].to_pylist() for name in names]
                if embedded:  # a missing image is then listed as an empty one is
                    values[columns.image or 0] = [image or b"" for image in values[columns.image or 0]]
                for cells in zip(*values, strict=True):
                    yield columns.row(f"row {next(numbers)}", cells)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise file.error("", f"not a readable Parquet file: {error}") from None
