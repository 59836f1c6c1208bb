"""Runs the code of the README and the docs."""

import re
import runpy

import pytest

from tests.helpers import ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, capsys, tmp_path, monkeypatch):
    """A page's blocks run in order. A text block is what the block before it prints."""
    monkeypatch.chdir(tmp_path)
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    names = {"__name__": "__main__"}
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            capsys.readouterr()
            exec(compile(block, page.name, "exec"), names)
        elif language == "text":
            assert capsys.readouterr().out == block


def test_the_readme_shows_a_real_report(capsys, tmp_path, monkeypatch):
    script, shown = re.search(
        r"`train.py`.*?```python\n(.*?)```.*?```console\n(.*?)\n```",
        (ROOT / "README.md").read_text(),
        re.DOTALL,
    ).groups()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script)
    runpy.run_path("train.py")
    assert capsys.readouterr().out.startswith(shown)
