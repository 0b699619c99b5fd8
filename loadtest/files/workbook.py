"""The sheets of an Excel workbook, with each cell as a CSV file would hold it."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from pathlib import Path

from loadtest.files.problems import MAX_UNPACKED_BYTES, TOO_BIG
from loadtest.files.table import Rows
from servers.errors import SetupError


def read_sheets(path: str) -> dict[str, Rows]:
    """Each visible sheet's rows, by their numbers in Excel. A formula gives its saved result."""
    import openpyxl  # a tenth of a second, which other files should not wait for

    with _explained(path):
        # From memory, because openpyxl refuses a path by its extension.
        data = io.BytesIO(Path(path).expanduser().read_bytes())
        if sum(part.file_size for part in zipfile.ZipFile(data).infolist()) > MAX_UNPACKED_BYTES:
            raise SetupError(f"{path} {TOO_BIG}")
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(data, read_only=True, data_only=True)
    sheets = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            # Some programs state a size of one cell, whatever the sheet holds.
            sheet.reset_dimensions()
            sheets[sheet.title] = _rows(path, sheet.iter_rows(values_only=True))
    return sheets


def _rows(path: str, rows: Iterator[tuple[object, ...]]) -> Rows:
    from openpyxl.utils.escape import unescape

    with _explained(path):
        for number, row in enumerate(rows, 1):
            # Excel writes a carriage return as _x000D_.
            yield number, [unescape(_text(cell)).replace("\r\n", "\n") for cell in row]


def _text(cell: object) -> str:
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        return str(cell.total_seconds())
    return "" if cell is None else str(cell)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception:  # openpyxl lets through whatever its zip and XML readers raise
        raise SetupError(
            f"{path} is a zip archive, or an Excel workbook that cannot be read; "
            "unpack it, or save it again as .xlsx or CSV UTF-8"
        ) from None
