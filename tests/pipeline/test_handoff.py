"""Only rank 0 lists the corpus and checks the shards. It passes the data directories to the other ranks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bertmill.data.corpus.sources import CorpusSources
from bertmill.pipeline import data_stages, handoff, model_stages
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage import artifacts
from bertmill.storage.atomic import write_json
from support.commands import COMMAND_TIMEOUT_SECONDS


@pytest.fixture
def run_on_two_ranks(monkeypatch):
    """Return a function that calls its argument on rank 1 in a thread and then on rank 0, and returns both futures."""
    thread_state = threading.local()
    is_rank_one_waiting = threading.Event()
    get_heartbeat_time = handoff.get_heartbeat_time

    def report_poll(path):
        heartbeat_time = get_heartbeat_time(path)
        is_rank_one_waiting.set()
        return heartbeat_time

    def get_context():
        return getattr(thread_state, "context", DistributedContext())

    def run_rank(rank, function):
        thread_state.context = DistributedContext(rank, world_size=2)
        return function()

    def run_ranks(function):
        with ThreadPoolExecutor(2) as executor:
            rank_one = executor.submit(run_rank, 1, function)
            is_rank_one_waiting.wait(COMMAND_TIMEOUT_SECONDS)
            return executor.submit(run_rank, 0, function), rank_one

    monkeypatch.setattr(handoff, "get_heartbeat_time", report_poll)
    monkeypatch.setattr(DistributedContext, "from_environment", get_context)
    return run_ranks


@pytest.fixture
def scanning_ranks(monkeypatch):
    """Return the set of ranks that have listed the corpus or checked the files of a data directory."""
    ranks = set()

    def record_rank(function):
        def wrapper(*arguments):
            ranks.add(DistributedContext.from_environment().rank)
            return function(*arguments)

        return wrapper

    for owner, name in [(CorpusSources, "from_config"), (artifacts, "read_manifest"), (data_stages, "read_manifest")]:
        monkeypatch.setattr(owner, name, record_rank(getattr(owner, name)))
    return ranks


@pytest.mark.parametrize("has_stale_record", [False, True])
def test_new_run_scans_data_only_on_rank_zero(
    make_pipeline, run_on_two_ranks, scanning_ranks, monkeypatch, has_stale_record
):
    pipelines = [make_pipeline(), make_pipeline()]
    config = pipelines[0].config
    expected_directories = make_pipeline().data.build_dataset().directories
    scanning_ranks.clear()
    record_path = Path(config.workdir, "data", "handoff", f"{config.name}.json")
    if has_stale_record:
        # A job was killed with other data. Its lock file is recent, but gets no heartbeat.
        record_path.parent.mkdir()
        write_json(record_path, {"tokens": "/stale"})
        lock_path = record_path.with_suffix(".lock")
        lock_path.write_text("stale\n")
        os.utime(lock_path, (lock_path.stat().st_mtime - 5,) * 2)
    barrier = threading.Barrier(2, timeout=COMMAND_TIMEOUT_SECONDS)
    received_directories = []

    def record_directories(_config, directories):
        received_directories.append(directories)
        barrier.wait()

    monkeypatch.setattr(model_stages, "pretrain", record_directories)
    for future in run_on_two_ranks(lambda: pipelines.pop().pretrain()):
        future.result()
    assert received_directories == [expected_directories] * 2
    assert scanning_ranks == {0}
    assert not record_path.exists()


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(("rank", "expected_ranks"), [(0, {0}), (1, set())])
def test_recorded_run_scans_data_only_on_rank_zero(
    make_pipeline, scanning_ranks, monkeypatch, rank, expected_ranks, is_finished
):
    pipeline = make_pipeline()
    directories = pipeline.data.build_dataset().directories
    pipeline.run.create_record(pipeline.config, directories, pipeline.config.train.steps)
    if is_finished:
        pipeline.run.final_checkpoint.mkdir(parents=True)
    scanning_ranks.clear()
    received_directories = []
    monkeypatch.setattr(model_stages, "pretrain", lambda _config, directories: received_directories.append(directories))
    monkeypatch.setattr(DistributedContext, "from_environment", lambda: DistributedContext(rank, world_size=2))
    make_pipeline().pretrain()
    assert received_directories == [directories]
    assert scanning_ranks == expected_ranks


def test_other_rank_raises_error_of_rank_zero(make_pipeline, run_on_two_ranks, monkeypatch):
    config = make_pipeline().config
    has_seen_lease = threading.Event()

    def report_missing_record(path):
        has_seen_lease.set()
        raise FileNotFoundError(path)

    def fail_build():
        assert has_seen_lease.wait(COMMAND_TIMEOUT_SECONDS)
        raise UserError("no corpus")

    monkeypatch.setattr(handoff, "read_json", report_missing_record)
    for future in run_on_two_ranks(lambda: handoff.share_data_directories(config, fail_build).__enter__()):
        with pytest.raises(UserError, match="no corpus"):
            future.result()
