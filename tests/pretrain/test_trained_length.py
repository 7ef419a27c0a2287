import json
import shutil

import pytest
from transformers import AutoTokenizer

LONG_PHASE_OVERRIDES = ["examples.seq_len=24", "examples.long_seq_len=56"]


def read_model_max_length(directory):
    return json.loads((directory / "tokenizer_config.json").read_text())["model_max_length"]


@pytest.mark.parametrize(("long_fraction", "expected_length"), [(0, 24), (0.1, 24), (0.5, 56)])
def test_export_has_longest_trained_length(make_pipeline, long_fraction, expected_length):
    """A tenth of 2 steps rounds to no step at the long length."""
    directory = make_pipeline(*LONG_PHASE_OVERRIDES, f"examples.long_share={long_fraction}", "train.steps=2").run_all()
    assert AutoTokenizer.from_pretrained(directory).model_max_length == expected_length
    assert f"in sequences of up to {expected_length} tokens" in (directory / "README.md").read_text()


@pytest.mark.parametrize(("parent_length", "expected_length"), [(16, 24), (40, 40), (10**30, 64), (None, 64)])
def test_continued_pretraining_keeps_parent_length_after_resume(
    trained_pipeline, make_continued_pipeline, tmp_path, parent_length, expected_length
):
    parent_directory = shutil.copytree(trained_pipeline.export(), tmp_path / "parent")
    (parent_directory / "manifest.json").unlink()
    path = parent_directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": parent_length}))
    overrides = [f"model.pretrained={parent_directory}", "examples.seq_len=24", "train.steps=2"]
    pipeline = make_continued_pipeline(*overrides, "train.checkpoint_every=1")
    pipeline.pretrain()
    shutil.rmtree(pipeline.run.final_checkpoint)
    pipeline.pretrain()
    # The export reads the length from the checkpoint, because the parent may be unavailable by then.
    shutil.rmtree(parent_directory)
    assert read_model_max_length(pipeline.export()) == expected_length
