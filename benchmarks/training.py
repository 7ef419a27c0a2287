"""Throughput and peak memory of `bertmill pretrain`, compared with transformers or, for a baseline, plain PyTorch."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import NamedTuple

import torch

from bertmill.config.loading import load_configs
from bertmill.config.registry import ENCODERS, NATIVE_MODEL_TYPE
from bertmill.runs.run import Run
from running import Result, get_corpus_path, run_bertmill, run_reference


class Case(NamedTuple):
    language: str
    overrides: str
    goal: float | None


LONG_SEQUENCES = "examples.seq_len=512 train.batch_size=8"
FEW_STEPS = "train.steps=6 train.log_every=2"  # The first metrics row is the warm-up.
CASES = [
    Case("en", "model=bert_mini", 3),
    Case("en", f"model=bert_base {FEW_STEPS}", 1.7),
    Case("zh", f"model=bert_mini {LONG_SEQUENCES}", 2),
    Case("zh", f"model=bert_base {LONG_SEQUENCES} {FEW_STEPS}", 2),
    Case("en", "model=modern_mini", None),
]
COMPILE_MODES = ["default", "reduce-overhead"] if torch.cuda.is_available() else ["default"]


def run_benchmark(options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    cases = CASES
    if options.overrides:
        cases = [Case(language, " ".join(options.overrides), None) for language in options.languages]
    for case in cases:
        if case.language in options.languages:
            yield from compare_case(case, options, scratch_directory)


def run_baseline_benchmark(options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    for model in ("bilstm", "lstm", "rnn", "bow"):
        case = Case(options.languages[0], f"model={model} train.steps=8 train.log_every=2", 2)
        yield from compare_case(case, options, scratch_directory)


def compute_steady_state_throughput(run: Run) -> float:
    """Return the tokens per second after the first metrics row."""
    rows = run.read_metrics()
    token_counts = [row["tokens"] - previous_row["tokens"] for previous_row, row in pairwise(rows)]
    return harmonic_mean([row["tokens_per_s"] for row in rows[1:]], token_counts)


def measure_reference_throughput(*arguments: str) -> float:
    return float(run_reference("training_peer.py", *arguments).output)


def compare_case(case: Case, options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    case_overrides = case.overrides.split()
    overrides = [f"corpus.path={get_corpus_path(case.language)}", f"workdir={scratch_directory}", "wandb.mode=offline"]
    overrides += ["train.devices=1", "train.steps=16", "train.log_every=4", "train.eval_examples=1", *case_overrides]
    [config] = load_configs(overrides)
    run_bertmill("examples", *overrides)
    process = run_bertmill("pretrain", *overrides)
    run = Run.from_config(config)
    throughput = compute_steady_state_throughput(run)
    utilization = mean(row["utilization"] for row in run.read_metrics()[1:])
    shown_overrides = [override for override in case_overrides if not override.startswith(("train.steps", "train.log"))]
    title = " ".join([case.language, *shown_overrides])

    is_baseline = ENCODERS[config.model.kind].model_type == NATIVE_MODEL_TYPE
    compile_modes = [] if options.eager or is_baseline else COMPILE_MODES
    setups = {"eager": []} | {f"compiled ({mode})": [f"--compile={mode}"] for mode in compile_modes}
    throughputs = {name: measure_reference_throughput(*overrides, *flags) for name, flags in setups.items()}
    formatted_throughputs = ", ".join(f"{name} {value:,.0f}" for name, value in throughputs.items())
    note = f"MFU {utilization:.0%}; the reference: {formatted_throughputs}"
    name = "plain PyTorch" if is_baseline else "transformers"
    yield Result(f"training {title}", name, throughput, max(throughputs.values()), "tokens/s", case.goal, note)
    if not is_baseline and config.objective.uses_sentence_pairs:
        sparse = max(measure_reference_throughput(*overrides, "--sparse-head", *flags) for flags in setups.values())
        yield Result(f"training {title}", "transformers with a sparse MLM head", throughput, sparse, "tokens/s")
    if not is_baseline and not torch.cuda.is_available():
        flags = ["--default-allocator", "train.steps=2", "train.log_every=1"]
        reference = run_reference("training_peer.py", *overrides, *flags)
        goal = 2 if case.goal else None
        yield Result(f"memory of {title}", name, process.peak_megabytes, reference.peak_megabytes, "MB", goal)
