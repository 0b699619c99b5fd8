import pytest


@pytest.fixture
def save(tmp_path):
    """Writes text as it stands, or bytes, and returns the path."""

    def write(content, name="data.csv"):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(file)

    return write
