"""The user's images: a folder, one image, or a table of paths, labels and groups."""

import io
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import msgspec

import servers
from loadtest.files import cells, read_records
from loadtest.files.problems import at_line, listed
from loadtest.files.records import BARE
from servers.errors import SetupError
from servers.vision import formats

PATH_KEYS = ("path", "imagepath", "filepath", "filename", "imagefile", "file", "image")
_LABEL_KEYS = ("label", "class", "classname")
COLUMN_KEYS = (*PATH_KEYS, *_LABEL_KEYS)
_NEEDS = "a list of images needs a header with a `path` column"


class Image(msgspec.Struct, frozen=True):
    path: str
    label: str | None = None
    groups: dict[str, str] = {}


class ImageSet(msgspec.Struct, frozen=True):
    images: list[Image]
    unreadable: list[str]
    warnings: list[str]


def read_images(path: str) -> ImageSet:
    """Every image is decoded once, so that a bad file shows now and not as a server's failure."""
    source = Path(path).expanduser().absolute()
    notes: list[str] = []
    if source.is_dir():
        listing = _from_folder(source, notes)
    elif has_image_content(source) or named_as_image(path):
        listing = [Image(str(source))]
    else:
        listing = _from_table(path, source.parent, notes)

    faults = {file: _fault(file) for file in {image.path for image in listing}}
    images = [image for image in listing if not faults[image.path]]
    unreadable = [f"{image.path}: {faults[image.path]}" for image in listing if faults[image.path]]
    if not images:
        first = "".join(f"\n  {fault}" for fault in unreadable[:5])
        raise SetupError(f"{path} has no usable image; JPEG, PNG and WebP can be sent{first}")
    unlabelled = sum(image.label is None for image in images)
    if 0 < unlabelled < len(images):
        notes.append(f"{path}: no label for {unlabelled:,} of {len(images):,} images")
    if alike := cells.lookalike_labels(image.label for image in images):
        notes.append(f"{path}: the labels {alike}")
    return ImageSet(images, unreadable, notes)


def bundled_images() -> ImageSet:
    """The photos that ship with the vision server, labelled where its labels.csv lists them."""
    folder = Path(servers.__file__).absolute().parent / "vision" / "photos"
    table = folder / "labels.csv"
    labelled = _from_table(str(table), folder, []) if table.exists() else []
    by_path = {image.path: image for image in labelled}
    photos = read_images(str(folder))
    return ImageSet([by_path.get(i.path, i) for i in photos.images], photos.unreadable, [])


def named_as_image(name: str) -> bool:
    return Path(name).suffix.lower() in formats.SUFFIXES


def has_image_content(file: Path) -> bool:
    return os.path.isfile(file) and formats.media_type(file) is not None  # noqa: PTH113


def image_file(image: Image) -> tuple[bytes, str]:
    """The file's bytes and its media type, such as image/png."""
    try:
        data = Path(image.path).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {image.path}: {error.strerror}.") from None
    if (media_type := formats.media_type(io.BytesIO(data))) is None:
        raise SetupError(f"{image.path} is no longer an image. Restore it, or leave it out.")
    return data, media_type


def _from_folder(folder: Path, notes: list[str]) -> list[Image]:
    images, strays, nested = [], [], False
    for file in _walk(folder, frozenset()):
        parts = file.relative_to(folder).parts
        if named_as_image(file.name) or has_image_content(file):
            label = cells.label(parts[0], "the folder") if len(parts) > 1 else None
            images.append(Image(str(file), label))
            nested |= len(parts) > 2
        else:
            strays.append("/".join(parts))
    if strays:
        notes.append(f"{folder}: ignored what is not an image: {listed(strays)}")
    if nested:
        notes.append(f"{folder}: some images lie deeper; their class is the outermost sub-folder")
    return images


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, as data sets are often assembled from them, but not in a circle."""
    real = folder.resolve()
    if real in above:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            continue
        yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _from_table(path: str, folder: Path, notes: list[str]) -> list[Image]:
    records = read_records(path, COLUMN_KEYS, _NEEDS)
    images: list[Image] = []
    for line, record in records.rows:
        path_key = next((key for key in (*PATH_KEYS, BARE) if key in record), None)
        if path_key is None or (
            path_key == BARE and not images and not named_as_image(str(record[BARE]))
        ):
            raise at_line(path, line, f"no image path here; {_NEEDS}")
        written = record.pop(path_key)
        if not written or not isinstance(written, str):
            raise at_line(path, line, "the path is empty; fill it in or remove the row")
        label_key = next((key for key in _LABEL_KEYS if key in record), "label")
        try:
            label = cells.label(record.pop(label_key, None), "the label")
            groups = {
                name: text
                for key, value in record.items()
                if (name := records.names[key].lower()) and (text := cells.label(value, name))
            }
        except ValueError as error:
            raise at_line(path, line, str(error)) from None
        images.append(Image(str(_locate(written, folder)), label, groups))
    notes += records.file.warnings
    return images


def _locate(written: str, folder: Path) -> Path:
    """Looks beside the table first, and allows for a table made on Windows or macOS."""
    portable = os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 - Path's may raise
    spellings = [portable, written, *(unicodedata.normalize(f, portable) for f in ("NFC", "NFD"))]
    candidates = [base / text for base in (folder, Path.cwd()) for text in spellings]
    windows = PureWindowsPath(written)
    if windows.drive:
        # The images moved here with the table, so some tail of the old path still holds.
        parts = windows.parts
        candidates += [folder.joinpath(*parts[start:]) for start in range(1, len(parts))]
    return next((file for file in candidates if os.path.isfile(file)), candidates[0])  # noqa: PTH113


def _fault(path: str) -> str | None:
    """Why the bundled server would refuse the file."""
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a name that is too long
        return "no such file"
    if Path(path).stat().st_size >= formats.MAX_BODY_BYTES:
        return f"it is over {formats.MAX_BODY_BYTES >> 20} MiB"
    try:
        with warnings.catch_warnings(action="ignore"), formats.opened(Path(path)) as image:
            # A JPEG decodes much faster at an eighth of its size, and still reads every byte.
            image.draft(None, (1, 1))
            image.load()
    except formats.BadImage as error:
        return str(error)
    return None
