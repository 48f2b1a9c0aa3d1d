import pytest

from lamina.pytorch.primitives import gemm_routes


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of a table that does not exist yet, and that this test's GEMMs read."""
    path = tmp_path / "gemm.json"
    monkeypatch.setenv("LAMINA_GEMM_TABLE", str(path))
    gemm_routes.ROUTES.find.cache_clear()
    yield path
    gemm_routes.ROUTES.find.cache_clear()
