"""The CPU time that one rank spends on loading, for several world sizes, on a store of 16,384 shards.

    python benchmarks/suite.py loader

The shards are hard links to those of a real corpus, so every read
hits the page cache, and the latency of a network file system is not included.
"""

import math
import multiprocessing
import os
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertmill.config.loading import load_configs
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.objectives.base import ObjectiveBatch
from bertmill.pipeline.data_stages import DataStages
from bertmill.runtime.process import disable_malloc_trim
from bertmill.storage.atomic import MANIFEST, read_json, write_json
from bertmill.training.loader import compute_chunk_size
from running import Result, get_corpus_path

SHARD_COUNT = 16_384
SHARDED_ARRAYS = {"tokens": "tokens", "examples": "windows", "words": "word_starts"}
EXAMPLES_PER_RANK = 64
GOAL_TOKENS_PER_CPU_SECOND = 1e6
# A case ends at a multiple of this many global examples, one shuffle buffer, after MIN_CPU_SECONDS.
EXAMPLES_PER_INTERVAL = 65_536
MIN_CPU_SECONDS = 2


@dataclass(frozen=True)
class Case:
    masking: str
    world_size: int
    local_batch_size: int = EXAMPLES_PER_RANK
    # One of this many DataLoader workers is measured, which take chunks of steps in turn.
    worker_count: int = 1
    goal_tokens_per_cpu_second: float = GOAL_TOKENS_PER_CPU_SECOND

    def __str__(self) -> str:
        title = f"loader, {self.masking} masks, 1 rank of {self.world_size} with {self.local_batch_size} examples"
        if self.worker_count > 1:
            title += f", 1 worker of {self.worker_count}"
        return title


def list_cases() -> list[Case]:
    world_sizes = (8, 64, 256)
    cases = [Case(masking, world_size) for masking in ("token", "word") for world_size in world_sizes]
    cases += [Case("token", world_size, worker_count=4) for world_size in world_sizes]
    # These goals are the rates at which one GPU consumes tokens.
    cases.append(Case("token", 1, local_batch_size=32, goal_tokens_per_cpu_second=2.6e6))
    cases.append(Case("token", 1, local_batch_size=256, goal_tokens_per_cpu_second=0.9e6))
    return cases


def link_shards(directories: dict[str, Path], output_directory: Path) -> dict[str, Path]:
    """Return data directories whose training split repeats the shards of `directories` up to SHARD_COUNT."""
    manifest = read_json(directories["examples"] / MANIFEST)
    counts = manifest["counts"]["train"]
    original_indices = [index % len(counts["shard_sources"]) for index in range(SHARD_COUNT)]
    for key in ("shard_sources", "examples_by_shard"):
        counts[key] = [counts[key][index] for index in original_indices]
    shutil.rmtree(output_directory, ignore_errors=True)
    for name, array_name in SHARDED_ARRAYS.items():
        (output_directory / name / "train").mkdir(parents=True)
        for index, original_index in enumerate(original_indices):
            original_path = directories[name] / f"train/{original_index:06d}.{array_name}.npy"
            os.link(original_path, output_directory / name / f"train/{index:06d}.{array_name}.npy")
    write_json(output_directory / "examples" / MANIFEST, manifest)
    return directories | {name: output_directory / name for name in SHARDED_ARRAYS}


def load_step(dataset: PretrainingDataset, case: Case, step: int) -> int:
    """Make the calls of `PretrainingWorkload.iter_micro_batches` for the last rank, and return its token count."""
    stream, example_indices = dataset.get_train_batch(step)
    examples = stream.collate_examples(example_indices[-case.local_batch_size :])
    ObjectiveBatch.from_examples(examples)
    return examples.count_targets().tokens


def measure_throughput(case: Case, overrides: list[str], directories: dict[str, Path]) -> float:
    """Return the rank's own tokens per second of CPU time, which includes system time and all threads."""
    batch_size = case.world_size * case.local_batch_size
    [config] = load_configs([*overrides, f"objective.masking={case.masking}", f"train.batch_size={batch_size}"])
    if case.masking == "token":
        directories = {name: directory for name, directory in directories.items() if name != "words"}
    dataset = PretrainingDataset(directories, config)
    chunk_size = compute_chunk_size(case.world_size)
    steps_per_interval = math.lcm(EXAMPLES_PER_INTERVAL // batch_size, chunk_size * case.worker_count)

    def load_interval(interval_index: int) -> int:
        indices = range(interval_index * steps_per_interval, (interval_index + 1) * steps_per_interval)
        steps = (index + 1 for index in indices if index // chunk_size % case.worker_count == 0)
        return sum(load_step(dataset, case, step) for step in steps)

    # The first interval also loads the vocabulary and the manifest.
    load_interval(0)
    interval_index = 1
    token_count = 0
    start_time = time.process_time()
    while (cpu_seconds := time.process_time() - start_time) < MIN_CPU_SECONDS:
        token_count += load_interval(interval_index)
        interval_index += 1
    return token_count / cpu_seconds


def run_benchmark(options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    overrides = [f"corpus.path={get_corpus_path(options.languages[0])}", f"workdir={scratch_directory}"]
    overrides += ["examples.seq_len=128", "examples.long_share=0"]
    [config] = load_configs([*overrides, "objective.masking=word"])
    directories = link_shards(DataStages(config).build_dataset().directories, scratch_directory / "linked")
    for case in list_cases():
        # Like a DataLoader worker, this process is forked and does not return freed memory to the kernel.
        with multiprocessing.get_context("fork").Pool(1, disable_malloc_trim) as pool:
            throughput = pool.apply(measure_throughput, (case, overrides, directories))
        yield Result(str(case), "the goal", throughput, case.goal_tokens_per_cpu_second, "tokens/CPU-s", goal=1)
