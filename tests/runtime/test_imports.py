import subprocess
import sys

import pytest

SCRIPT = """
import gc
import sys

from bertmill.runtime.imports import install_import_hook

install_import_hook()
import torchmetrics

assert "torchmetrics.plot" not in sys.modules
assert torchmetrics.value == 7
assert "torchmetrics.plot" in sys.modules

import torch

assert not torch.was_gc_enabled
assert gc.isenabled()
assert gc.get_freeze_count() > 0
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="requires lazy imports")
def test_import_hook_defers_submodules_and_pauses_garbage_collection(tmp_path):
    """The stub packages in the working directory shadow the installed ones."""
    (tmp_path / "torchmetrics").mkdir()
    (tmp_path / "torchmetrics/__init__.py").write_text("from torchmetrics.plot import value\n")
    (tmp_path / "torchmetrics/plot.py").write_text("value = 7\n")
    (tmp_path / "torch.py").write_text("import gc\nwas_gc_enabled = gc.isenabled()\n")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
