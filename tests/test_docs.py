import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("page", "tests"), [("README.md", 1), ("docs/divergence.md", 9)])
def test_the_examples_of_a_page_run(project, page, tests):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    project.file("test_page.py", "\n\n".join(blocks)).record()
    project.run().expect(passed=tests)
