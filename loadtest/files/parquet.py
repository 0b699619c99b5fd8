"""The rows of a Parquet file, as JSON would hold them. pyarrow is 190 MB, so it is an extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servers.errors import SetupError

SIGNATURE = b"PAR1\x15"
# Few enough that a batch of images fits in memory, and enough to make a batch's own cost small.
_BATCH_ROWS = 1024


def parquet_rows(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SetupError(
            f"{path} is a Parquet file; to read it, pip install 'inference-loadtest[parquet]'"
        ) from None
    number = 1
    try:
        with pyarrow.parquet.ParquetFile(Path(path).expanduser()) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                names, columns = batch.schema.names, map(_values, batch.columns)
                rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
                yield from enumerate(rows, number)
                number += batch.num_rows
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"cannot read {path} as Parquet ({cause}); export it again") from None


def _values(column: Any) -> list[Any]:
    from pyarrow import duration, types

    if types.is_duration(column.type):
        gaps = column.cast(duration("us"), safe=False).to_pylist()
        return [None if gap is None else gap.total_seconds() for gap in gaps]
    if types.is_temporal(column.type) or types.is_decimal(column.type):
        column = column.cast("string")
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict")
    if types.is_nested(column.type) or types.is_floating(column.type):
        return list(map(_without_gaps, values))
    return values


def _without_gaps(value: Any) -> Any:
    """Parquet gives every row the keys of all rows, with null or NaN where it had none."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_gaps, value))
    return None if value != value else value
