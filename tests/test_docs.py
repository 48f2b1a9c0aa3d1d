"""The code samples of the manual run."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["experts.md", "fp8.md", "layers.md"])
def test_samples_run(page):
    samples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert samples
    for sample in samples:
        exec(compile(sample, page, "exec"), {})
