import io
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from loadtest.workload.images import Image, bundled_images, image_file, read_images
from servers.errors import SetupError


def photo(file, kind="JPEG", keep=1.0):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    stream = io.BytesIO()
    PIL.Image.fromarray(pixels).save(stream, kind)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(stream.getvalue()[: int(stream.tell() * keep)])
    return str(file)


def test_sub_folders_are_classes_and_strays_are_ignored(tmp_path):
    cat, dog = photo(tmp_path / "cat/a.JPG"), photo(tmp_path / "dog/unnamed", "PNG")
    for stray in ("cat/._a.JPG", "notes.txt", "dog/Thumbs.db"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    found = read_images(str(tmp_path))
    assert (found.images, found.unreadable) == ([Image(cat, "cat"), Image(dog, "dog")], [])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_image_is_listed_as_unreadable(tmp_path, kind):
    whole = photo(tmp_path / f"whole.{kind}", kind)
    cut = photo(tmp_path / f"cut.{kind}", kind, keep=0.9)
    found = read_images(str(tmp_path))
    assert found.images == read_images(whole).images == [Image(whole)]
    assert [fault.partition(": ")[0] for fault in found.unreadable] == [cut]
    with pytest.raises(SetupError, match="no usable image"):
        read_images(cut)


@pytest.mark.parametrize("written", ["pics/a.jpg", r".\pics\a.jpg", r"C:\Users\me\pics\a.jpg"])
def test_a_table_gives_labels_and_groups(tmp_path, save, written):
    path = photo(tmp_path / "pics/a.jpg")
    text = f"Survey\r\nPath ;Label;Image Quality\r\n{written};cat; low\r\ngone.jpg;dog;high\r\n"
    found = read_images(save(text.encode("utf-16")))
    assert found.images == [Image(path, "cat", {"image quality": "low"})]
    assert found.unreadable == [f"{tmp_path / 'gone.jpg'}: no such file"]


def test_a_bare_list_of_paths_is_enough(tmp_path, save):
    path = photo(tmp_path / "a, b.jpg")
    assert read_images(save("a, b.jpg\n", "list.txt")).images == [Image(path)]


@pytest.mark.parametrize("text", ["a.jpg,cat\nb.jpg,dog\n", "prompt,label\nHi,en\n", "Hello\n"])
def test_a_table_without_paths_says_what_it_needs(save, text):
    with pytest.raises(SetupError, match="`path` column"):
        read_images(save(text))


def test_the_bundled_photos_are_all_usable():
    found = bundled_images()
    assert not found.unreadable
    assert all(Path(image.path).is_absolute() for image in found.images)
    assert any(image.label for image in found.images)


@pytest.mark.parametrize(
    ("kind", "media_type"), [("JPEG", "image/jpeg"), ("PNG", "image/png"), ("WEBP", "image/webp")]
)
def test_the_media_type_comes_from_the_content(tmp_path, kind, media_type):
    path = photo(tmp_path / "misnamed.gif", kind)
    assert image_file(Image(path)) == (Path(path).read_bytes(), media_type)


def test_an_image_that_the_server_would_refuse_is_unreadable(tmp_path):
    photo(tmp_path / "small.jpg")
    PIL.Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    [fault] = read_images(str(tmp_path)).unreadable
    assert fault == f"{tmp_path / 'huge.png'}: it has over 64 megapixels"
