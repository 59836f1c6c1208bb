"""Runs the notebooks."""

import tempfile

import nbclient
import nbformat
import pytest
from traitlets.config import Config

from tests.helpers import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, 4)
    # Over TCP, another test could take a port between its choice and the kernel's start.
    # `tmp_path` can be too long for the name of a socket.
    with tempfile.TemporaryDirectory() as sockets:
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}})
        nbclient.NotebookClient(
            notebook, config=config, timeout=300, resources={"metadata": {"path": tmp_path}}
        ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
