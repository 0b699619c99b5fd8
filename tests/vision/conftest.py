import os
from pathlib import Path

import pytest

from loadtest.workload.images import Image
from tests.vision import helpers


@pytest.fixture(scope="package", autouse=True)
def own_cache(tmp_path_factory):
    """Models are built afresh, away from the user's cache; Hugging Face's downloads are reused."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "vision-cache"))
        yield


@pytest.fixture(scope="package")
def colour_file(tmp_path_factory):
    return helpers.colour_model(tmp_path_factory.mktemp("colours"))


@pytest.fixture(scope="package")
def colours(own_cache, colour_file):
    with helpers.serving(colour_file) as client:
        yield client


@pytest.fixture
def images(tmp_path):
    for colour in helpers.COLOURS:
        (tmp_path / f"{colour}.png").write_bytes(helpers.plain(colour))
    return [Image(str(tmp_path / f"{colour}.png"), colour) for colour in helpers.COLOURS]
