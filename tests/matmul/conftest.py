import pytest

from lamina.pytorch.matmul import routes


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of a table that does not exist yet, and that this test's GEMMs read."""
    path = tmp_path / "gemm.json"
    monkeypatch.setenv("LAMINA_GEMM_TABLE", str(path))
    routes.forget()
    yield path
    routes.forget()
