"""Small random models of each family."""

import pytest

from tests.hf.models import FAMILIES, make


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def build():
    pytest.importorskip("transformers")
    return make
