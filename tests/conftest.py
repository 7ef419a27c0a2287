import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.logs import configure_logging
from bertmill.training import working_weights
from support.commands import TINY_OVERRIDES
from support.corpus_data import write_corpus
from support.graph_emulation import SEGMENT_SIZE, emulate_cuda_graphs

configure_logging()
# A shell ignores SIGINT in a background job, as in `nohup make test &`, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
# Results must be bitwise identical to those of subprocesses, which use one thread.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("slow")
    # Every module is imported by now. Without this, each garbage collection would traverse them all.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires CUDA")


@pytest.fixture(scope="session")
def real_data():
    if "BERTMILL_DATA" not in os.environ:
        pytest.skip("set BERTMILL_DATA to the directory of real datasets")
    return Path(os.environ["BERTMILL_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "mixed.jsonl")


@pytest.fixture
def tiny_overrides(corpus, tmp_path):
    """Return the overrides for a run that takes about one second."""
    return [*TINY_OVERRIDES, f"corpus.path={corpus}", f"workdir={tmp_path / 'work'}"]


@pytest.fixture
def make_pipeline(tiny_overrides):
    """Return a function that builds a Pipeline from `tiny_overrides` and any additional overrides."""
    return lambda *overrides: Pipeline(load_configs([*tiny_overrides, *overrides])[0])


@pytest.fixture
def make_continued_pipeline(tiny_overrides):
    """Return a function like `make_pipeline`, but without the overrides that `model.pretrained` determines."""
    base_overrides = [override for override in tiny_overrides if not override.startswith(("model.", "vocab."))]
    return lambda *overrides: Pipeline(load_configs([*base_overrides, *overrides])[0])


@pytest.fixture(scope="session")
def trained_pipeline(corpus, tmp_path_factory):
    """Return the Pipeline of a finished and exported run that has trained long enough to learn the corpus."""
    overrides = [
        *TINY_OVERRIDES,
        f"corpus.path={corpus}",
        f"workdir={tmp_path_factory.mktemp('trained')}",
        "train.steps=300",
        "train.batch_size=16",
        "optim.lr=1e-2",
    ]
    pipeline = Pipeline(load_configs(overrides)[0])
    pipeline.run_all()
    return pipeline


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def replayed_graphs(request, monkeypatch):
    """Enable real or emulated CUDA graphs, and return the list of the graphs that have been replayed."""
    if request.param == "emulated":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        emulate_cuda_graphs(monkeypatch.setattr)
    monkeypatch.setattr(working_weights, "_SEGMENT_SIZE", SEGMENT_SIZE)
    graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs
