"""Runs the examples of docs/exporting.md, whose `py` blocks are too slow for tests/test_docs.py."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bertmill
from bertmill.cli.main import main

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/exporting.md").read_text("utf-8")
SENTENCE_TRANSFORMERS_EXAMPLE, ONNX_EXPORT_EXAMPLE, ONNX_RUNTIME_EXAMPLE = re.findall(r"```py\n(.*?)```", PAGE, re.S)
EXPORT_DIRECTORY = "work/runs/NAME/export"


@pytest.fixture
def export_model(make_pipeline, tmp_path, monkeypatch):
    """Return a function that trains a tiny model, and exports it to `EXPORT_DIRECTORY`."""
    monkeypatch.chdir(tmp_path)
    return lambda *overrides: make_pipeline("name=NAME", "model.layers=1", *overrides).run_all()


@pytest.mark.parametrize("overrides", [[], ["model=modern_mini", "vocab=bpe"]])
def test_sentence_transformers_vectors_equal_predict_and_encode(export_model, overrides):
    export_model(*overrides)
    namespace = {}
    exec(SENTENCE_TRANSFORMERS_EXAMPLE, namespace)
    expected = bertmill.load(EXPORT_DIRECTORY).encode(namespace["texts"])[1]
    np.testing.assert_allclose(namespace["vectors"], expected, atol=1e-5)

    texts = ["The mill turns.", "磨坊在河边。", "The baker sells bread. " * 30]
    Path("lines.txt").write_text("\n".join(texts), "utf-8")
    main(["predict", "name=NAME", "predict.input=lines.txt", "predict.output=vectors.npy"])
    np.testing.assert_allclose(namespace["model"].encode(texts), np.load("vectors.npy"), atol=1e-5)


def test_onnx_runtime_vectors_equal_encode(export_model):
    interpreter = os.environ.get("BERTMILL_ONNXRUNTIME_PYTHON")
    if not interpreter:
        pytest.skip("set BERTMILL_ONNXRUNTIME_PYTHON to an interpreter that has onnxruntime and tokenizers")
    export_model()
    exec(ONNX_EXPORT_EXAMPLE, {})
    script = f"{ONNX_RUNTIME_EXAMPLE}\nnp.savez('outputs', texts=texts, vectors=vectors)"
    subprocess.run([interpreter, "-I", "-c", script], check=True)
    with np.load("outputs.npz") as outputs:
        expected = bertmill.load(EXPORT_DIRECTORY).encode(outputs["texts"].tolist())[1]
        np.testing.assert_allclose(outputs["vectors"], expected, atol=1e-5)
