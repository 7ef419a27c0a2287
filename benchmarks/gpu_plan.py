"""The rows of the GPU goal table, and the jobs that measure them."""

import math
import random
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from bertmill.config.schema import TaskConfig
from bertmill.data.files.writers import write_rows
from bertmill.tasks.splits import TaskData
from gpu_jobs import ClassifierJob, PeerJob, PredictionJob, StartupJob, TrainingJob, UntimedJob
from gpu_scheduler import Job


class PretrainingCase(NamedTuple):
    overrides: str
    gigabytes: float  # An upper estimate of the GPU memory that either side needs.
    throughput_goal: float | None = None


class Comparison(NamedTuple):
    """A line of the table. `reference` is the job to compare with, or a fixed goal in `unit`."""

    case: str
    job: Job
    reference_name: str
    reference: Job | float
    unit: str
    goal: float

    @property
    def jobs(self) -> list[Job]:
        return [side for side in (self.job, self.reference) if isinstance(side, Job)]


BASE_OVERRIDES = "model=bert_base train.batch_size=256 model.dropout=0"
# The order is that of the compilation time, longest first.
PRETRAINING_CASES = {
    "modern": PretrainingCase("model=modern_base train.batch_size=256", 42),
    "base": PretrainingCase(BASE_OVERRIDES, 26, 900_000),
    "defaults": PretrainingCase("model=bert_base", 8, 500_000),
    "fast": PretrainingCase("pipeline=fast", 3),
    "paper128": PretrainingCase("pipeline=bert_base train.log_every=10", 28),
    "paper512": PretrainingCase(
        "pipeline=bert_base examples.seq_len=512 examples.long_share=0 train.micro_batch_size=64 train.log_every=3", 30
    ),
}
ROW_NAMES = [*PRETRAINING_CASES, "zero1", "finetune", "predict", "startup"]

# A timed run is killed long before it would validate or save. The initialization does not affect the throughput.
_THROUGHPUT_OVERRIDES = ["train.compile=true", "model.init=normal"] + [
    f"train.{key}=100000" for key in ("steps", "eval_every", "checkpoint_every")
]
_TINY_MODEL_OVERRIDES = ["model.layers=2", "model.hidden_size=32", "model.heads=2", "model.feed_forward_size=64"]
_TINY_TRAINING_OVERRIDES = [
    "train.batch_size=4",
    "train.micro_batch_size=2",
    "train.compile=false",
    "model.init=normal",
]
# Without these limits, each concurrent job would start one thread and one compile worker for each core.
_CONCURRENT_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
# A process with a CUDA context and a small model, or with a base model that has not taken a step.
_IDLE_GIGABYTES = 2
_TASK_GIGABYTES = 6
# This is a multiple of the 50 batches of 32 rows that Trainer sorts together.
_PEER_ROW_COUNT = 6400
_TINY_PEER_ROW_COUNT = 320
_BENCHMARK_DIRECTORY = Path(__file__).resolve().parent


def build_test_jobs() -> list[Job]:
    """Return one job for each file that has a test with the `gpu` marker, or with the fixture that adds it."""
    test_directory = _BENCHMARK_DIRECTORY.parent / "tests"
    return [
        UntimedJob(
            name="-".join(path.relative_to(test_directory.parent).with_suffix("").parts),
            arguments=["-m", "pytest", "-m", "gpu", "--quiet", "--tb=short", "-p", "no:cacheprovider", str(path)],
            environment=_CONCURRENT_ENVIRONMENT,
            gigabytes=_IDLE_GIGABYTES,
            warmup_timeout=240,
        )
        for path in sorted(test_directory.rglob("test_*.py"))
        if any(name in path.read_text() for name in ("mark.gpu", "replayed_graphs"))
    ]


class Plan:
    """The `jobs` and `comparisons` of the rows that `options` selects."""

    def __init__(self, options: Namespace, scratch_directory: Path) -> None:
        self.jobs: list[Job] = []
        self.comparisons: list[Comparison] = []
        self._options = options
        self._scratch_directory = scratch_directory
        self._workdir = (options.workdir or scratch_directory).resolve()
        self._train_path = options.task / "train.tsv"
        self._prediction_input_path = scratch_directory / "texts.jsonl"
        self._model_link = scratch_directory / "classifier"
        self._corpus_overrides = [f"corpus.path={options.corpus}", *(["vocab.size=2000"] if options.tiny else [])]
        self._tiny_overrides = _TINY_MODEL_OVERRIDES + _TINY_TRAINING_OVERRIDES if options.tiny else []

        row_names = set(options.row_names)
        self._data_job = self._add_data_job()
        # The classifier starts first, because other jobs depend on it.
        classifier_job = self._add_classifier_job() if row_names & {"finetune", "predict"} else None
        pretraining_jobs = {
            name: self._add_pretraining_row(name, case)
            for name, case in PRETRAINING_CASES.items()
            if name in row_names or (name == "base" and "zero1" in row_names)
        }
        if "zero1" in row_names:
            self._add_zero1_row(pretraining_jobs["base"])
        if "finetune" in row_names:
            self._add_finetuning_row(classifier_job)
        if "startup" in row_names:
            self._add_startup_rows()
        if "predict" in row_names:
            self._add_prediction_row(classifier_job)

    def write_task_inputs(self) -> None:
        """Write the files that the prediction job and the task peers read."""
        if not {"finetune", "predict"} & set(self._options.row_names):
            return
        task_data = TaskData.load(TaskConfig(train=str(self._train_path)), self._scratch_directory)
        examples = list(task_data.splits["train"].examples)
        random.Random(0).shuffle(examples)
        sample_size = _TINY_PEER_ROW_COUNT if self._options.tiny else _PEER_ROW_COUNT
        labeled_rows = ({"text": example.text, "label": example.label} for example in examples[:sample_size])
        write_rows(self._get_sample_path("finetune"), labeled_rows)
        if "predict" in self._options.row_names:
            # The index makes every row distinct, so that no cache can skip one.
            repeated_examples = enumerate(islice(cycle(examples), self._options.predict_rows))
            rows = [{"text": f"{example.text} {index}"} for index, example in repeated_examples]
            write_rows(self._prediction_input_path, rows)
            write_rows(self._get_sample_path("predict"), random.Random(0).sample(rows, min(sample_size, len(rows))))

    def _get_sample_path(self, job_name: str) -> Path:
        return self._scratch_directory / f"{job_name}-sample.jsonl"

    def _get_run_directory(self, job_name: str) -> Path:
        # The prefix prevents a later benchmark with the same --workdir from resuming the run.
        return self._workdir / "runs" / f"{self._scratch_directory.name}-{job_name}"

    def _get_run_overrides(self, job_name: str) -> list[str]:
        run_name = self._get_run_directory(job_name).name
        return [f"workdir={self._workdir}", f"name={run_name}", "wandb.mode=disabled", "train.devices=1"]

    def _add_job(self, job_class: type[Job], name: str, command: str, overrides: list[str], **fields: object) -> Job:
        arguments = ["-m", "bertmill", command, *self._get_run_overrides(name), *overrides]
        self.jobs.append(job_class(name=name, arguments=arguments, **fields))
        return self.jobs[-1]

    def _add_timed_job(
        self, job_class: type[Job], name: str, command: str, overrides: list[str], **fields: object
    ) -> Job:
        if fields.get("gigabytes", math.inf) < math.inf:
            fields["environment"] = _CONCURRENT_ENVIRONMENT
        overrides = [*overrides, *self._options.overrides]
        return self._add_job(job_class, name, command, overrides, run_directory=self._get_run_directory(name), **fields)

    def _add_peer_job(self, job: Job, script_name: str, arguments: list[str], gigabytes: float) -> Job:
        """Return the job of the reference for `job`. Under --no-peers it is not scheduled."""
        peer_job = PeerJob(
            name=f"{job.name}-peer",
            arguments=[str(_BENCHMARK_DIRECTORY / script_name), *arguments],
            environment=_CONCURRENT_ENVIRONMENT,
            dependency=job.dependency,
            gigabytes=_IDLE_GIGABYTES,
            extra_timed_gigabytes=gigabytes - _IDLE_GIGABYTES,
            measurement_timeout=60,
        )
        if not self._options.no_peers:
            # The peers take longest to compile, so they start before the jobs that could leave them no memory.
            self.jobs.insert(self.jobs.index(job.dependency) + 1, peer_job)
        return peer_job

    def _add_data_job(self) -> Job:
        return self._add_job(UntimedJob, "data", "examples", self._corpus_overrides, gigabytes=0)

    def _add_classifier_job(self) -> Job:
        """Add the job that makes the bert_base classifier which both sides load. Its accuracy is irrelevant."""
        overrides = [*self._corpus_overrides, *self._tiny_overrides, "train.compile=false", "task.init=random"]
        overrides += [f"task.train={self._options.task / 'dev.tsv'}", "task.max_examples=64", "task.epochs=1"]
        return self._add_job(
            ClassifierJob,
            "classifier",
            "finetune",
            overrides,
            environment=_CONCURRENT_ENVIRONMENT,
            dependency=self._data_job,
            gigabytes=_TASK_GIGABYTES,
            model_link=self._model_link,
        )

    def _get_pretraining_overrides(self, case: PretrainingCase) -> list[str]:
        return [*self._corpus_overrides, *case.overrides.split(), *_THROUGHPUT_OVERRIDES, *self._tiny_overrides]

    def _add_pretraining_job(self, name: str, case: PretrainingCase) -> Job:
        overrides = self._get_pretraining_overrides(case)
        return self._add_timed_job(
            TrainingJob, name, "pretrain", overrides, dependency=self._data_job, gigabytes=case.gigabytes
        )

    def _add_pretraining_row(self, name: str, case: PretrainingCase) -> Job:
        job = self._add_pretraining_job(name, case)
        if name not in self._options.row_names:
            return job
        arguments = [*self._get_run_overrides(name), *self._get_pretraining_overrides(case)]
        if self._options.tiny:
            arguments.append("--trace-only")
        peer_job = self._add_peer_job(job, "gpu_training_peer.py", arguments, case.gigabytes)
        title = " ".join(override for override in case.overrides.split() if not override.startswith("train.log_every"))
        self.comparisons.append(Comparison(f"{name} ({title})", job, "transformers", peer_job, "tokens/s", 2))
        if case.throughput_goal:
            self.comparisons.append(Comparison(name, job, "the goal", case.throughput_goal, "tokens/s", 1))
        return job

    def _add_zero1_row(self, base_job: Job) -> None:
        job = self._add_pretraining_job("zero1", PretrainingCase(f"{BASE_OVERRIDES} strategy=zero1", 28))
        self.comparisons.append(Comparison("zero1 on one rank", job, "no strategy", base_job, "tokens/s", 0.93))

    def _add_finetuning_row(self, classifier_job: Job) -> None:
        overrides = [f"model.pretrained={self._model_link}", f"task.train={self._train_path}"]
        overrides.append(f"task.dev={self._options.task / 'dev.tsv'}")
        job = self._add_timed_job(
            TrainingJob, "finetune", "finetune", overrides, dependency=classifier_job, gigabytes=_TASK_GIGABYTES
        )
        peer_job = self._add_task_peer_job(job)
        self.comparisons.append(Comparison("finetune", job, "a length-grouped Trainer", peer_job, "tokens/s", 3))

    def _add_prediction_row(self, classifier_job: Job) -> None:
        overrides = [f"model.pretrained={self._model_link}", f"predict.input={self._prediction_input_path}"]
        overrides.append(f"predict.output={self._scratch_directory / 'predictions.jsonl'}")
        job = self._add_timed_job(
            PredictionJob,
            "predict",
            "predict",
            overrides,
            dependency=classifier_job,
            measurement_timeout=150,
            row_count=self._options.predict_rows,
        )
        peer_job = self._add_task_peer_job(job)
        self.comparisons.append(Comparison("predict", job, "a sorted pipeline", peer_job, "rows/s", 2))

    def _add_task_peer_job(self, job: Job) -> Job:
        arguments = [job.name, str(self._model_link), str(self._get_sample_path(job.name))]
        return self._add_peer_job(job, "gpu_tasks_peer.py", arguments, _TASK_GIGABYTES)

    def _add_startup_rows(self) -> None:
        """Add two runs that share an initially empty compile cache."""
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch_directory / "inductor"),
            "TRITON_CACHE_DIR": str(self._scratch_directory / "triton"),
        }
        overrides = [*self._corpus_overrides, "model=bert_base", "train.compile=true", "train.log_every=1"]
        overrides += self._tiny_overrides
        previous_job = self._data_job
        for cache_state, goal_seconds in (("cold", 60), ("warm", 15)):
            job = self._add_timed_job(
                StartupJob,
                f"startup-{cache_state}",
                "pretrain",
                overrides,
                environment=environment,
                dependency=previous_job,
                measurement_timeout=150,
            )
            case = f"startup with a {cache_state} compile cache"
            self.comparisons.append(Comparison(case, job, "the goal", goal_seconds, "s", 1))
            previous_job = job
