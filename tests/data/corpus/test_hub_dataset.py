"""The revision of a Hub dataset. A mock Hub reports the latest commit, and `datasets` streams a local directory."""

import shutil
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import Mock

import datasets
import huggingface_hub
import pytest

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus import hub_dataset
from bertmill.data.corpus.hub_dataset import DatasetPart, resolve_dataset_revision
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.errors import UserError
from support.corpus_data import write_corpus
from support.mock_servers import serve_http

FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40


@dataclass
class MockHub:
    latest_commit: str = FIRST_COMMIT
    error_status_codes: list[int] = field(default_factory=list)
    request_count: int = 0

    def respond(self, _path, _body):
        self.request_count += 1
        if self.error_status_codes:
            return self.error_status_codes.pop(0), {}
        return 200, {"id": "lab/corpus", "sha": self.latest_commit}


@pytest.fixture
def hub(monkeypatch):
    mock_hub = MockHub()
    with serve_http(lambda *request: mock_hub.respond(*request)) as url:
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_dataset, "_RETRY_DELAYS_SECONDS", (0, 0))
        yield mock_hub


@pytest.fixture
def make_dataset_pipeline(make_pipeline, tmp_path, monkeypatch):
    """Return a function that builds a Pipeline for the dataset `lab/corpus` or `lab/other`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for seed, name in enumerate(["lab/corpus", "lab/other"]):
        Path(name).mkdir(parents=True)
        write_corpus(tmp_path / name / "train.jsonl", seed=seed)

    def build_pipeline(*overrides, dataset="lab/corpus"):
        config = make_pipeline("corpus.path=", "name=streamed", *overrides).config
        return Pipeline(replace(config, corpus=replace(config.corpus, dataset=dataset)))

    return build_pipeline


def test_new_commit_changes_neither_prepared_data_nor_finished_run(hub, make_dataset_pipeline, tmp_path):
    shards_directory = make_dataset_pipeline().data.build_shards()
    hub.latest_commit = SECOND_COMMIT

    pipeline = make_dataset_pipeline()
    pipeline.pretrain()
    assert pipeline.run.data_directories["prepare"] == shards_directory
    assert hub.request_count == 1

    # Release 1a935a9 wrote no such file, and deleting it is how a user updates the dataset.
    [record_path] = tmp_path.glob("work/data/prepare/*.revision")
    record_path.unlink()
    assert make_dataset_pipeline("name=updated").data.sources.revision == SECOND_COMMIT
    assert make_dataset_pipeline().data.directories == pipeline.run.data_directories
    with pytest.raises(UserError, match="has changed since"):
        make_dataset_pipeline(f"corpus.dataset_revision={SECOND_COMMIT}").validate_run()

    shutil.rmtree(shards_directory)
    assert make_dataset_pipeline().data.sources.revision == SECOND_COMMIT


def test_resolve_dataset_revision_records_each_dataset_separately(hub, tmp_path):
    resolve_dataset_revision(CorpusConfig(dataset="lab/corpus"), tmp_path)
    hub.latest_commit = SECOND_COMMIT
    assert resolve_dataset_revision(CorpusConfig(dataset="lab/other"), tmp_path) == SECOND_COMMIT


def test_resolve_dataset_revision_retries_after_rate_limit_and_server_error(hub, tmp_path):
    hub.error_status_codes = [429, 503]
    assert resolve_dataset_revision(CorpusConfig(dataset="lab/corpus"), tmp_path) == FIRST_COMMIT


@pytest.mark.parametrize(("status_code", "expected_request_count"), [(404, 1), (429, 3)])
def test_resolve_dataset_revision_reports_persistent_error(hub, tmp_path, status_code, expected_request_count):
    hub.error_status_codes = [status_code] * 4
    with pytest.raises(UserError, match=f"corpus.dataset=lab/corpus cannot be streamed: .*{status_code}"):
        resolve_dataset_revision(CorpusConfig(dataset="lab/corpus"), tmp_path)
    assert hub.request_count == expected_request_count


def test_resolve_dataset_revision_times_out(hub, tmp_path, monkeypatch):
    test_finished = threading.Event()
    monkeypatch.setattr(hub, "respond", lambda *_: (200, {"id": "lab/corpus", "sha": test_finished.wait(5)}))
    monkeypatch.setattr(hub_dataset, "_REQUEST_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(UserError, match="timed out"):
        resolve_dataset_revision(CorpusConfig(dataset="lab/corpus"), tmp_path)
    test_finished.set()


def test_split_dataset_retries_after_rate_limit(hub, make_dataset_pipeline, monkeypatch):
    load_dataset = datasets.load_dataset

    def query_hub_and_load_dataset(path, *args, **kwargs):
        # `datasets` makes this request for a Hub name, but not for a local directory.
        huggingface_hub.dataset_info(path)
        return load_dataset(path, *args, **kwargs)

    monkeypatch.setattr(datasets, "load_dataset", query_hub_and_load_dataset)
    hub.error_status_codes = [429]
    assert hub_dataset.split_dataset(make_dataset_pipeline().config.corpus, "main") == [DatasetPart("main", 0, 1)]


@pytest.mark.parametrize(
    ("revision", "dataset", "expected_reads"), [("main", "lab/other", ["lab/other"]), (FIRST_COMMIT, "lab/corpus", [])]
)
def test_prepare_reuses_dataset_read_task_of_failed_attempt_only_at_commit_hash(
    make_dataset_pipeline, monkeypatch, revision, dataset, expected_reads
):
    override = f"corpus.dataset_revision={revision}"
    failed_artifact = make_dataset_pipeline(override, "corpus.seed=7").data.artifacts["prepare"]
    with monkeypatch.context() as patch:
        patch.setattr("bertmill.data.corpus.stage.ShardPlanner", Mock(side_effect=UserError("after the read pass")))
        with pytest.raises(UserError, match="after the read pass"):
            failed_artifact.build_if_missing()

    read_datasets = []
    read_documents = DatasetPart.read_documents

    def record_and_read_documents(part, corpus, *args):
        read_datasets.append(corpus.dataset)
        return read_documents(part, corpus, *args)

    monkeypatch.setattr(DatasetPart, "read_documents", record_and_read_documents)
    make_dataset_pipeline(override, dataset=dataset).data.build_shards()
    assert read_datasets == expected_reads
