"""Throughput of `bertmill pretrain` from roberta-base, compared with the `Trainer` of transformers."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from bertmill.config.loading import load_configs
from bertmill.runs.run import Run
from running import Result, get_corpus_path, run_bertmill, run_reference
from training import COMPILE_MODES, FEW_STEPS, compute_steady_state_throughput

MODEL_NAME = "FacebookAI/roberta-base"
CPU_GOAL = 1.7
GPU_GOAL = 2
GPU_STEPS = "train.batch_size=128 train.steps=120 train.log_every=40"


def measure_trainer_throughput(*arguments: str) -> float:
    # Trainer prints its own summary first.
    return float(run_reference("trainer_peer.py", *arguments).output.splitlines()[-1])


def run_benchmark(options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    has_gpu = torch.cuda.is_available()
    overrides = [
        f"model.pretrained={MODEL_NAME}",
        f"corpus.path={get_corpus_path('en')}",
        f"workdir={scratch_directory}",
        *["objective=mlm", "wandb.mode=offline", "train.devices=1", "train.eval_examples=1"],
        *(GPU_STEPS if has_gpu else FEW_STEPS).split(),
        *options.overrides,
    ]
    [config] = load_configs(overrides)
    run_bertmill("pretrain", *overrides)
    throughput = compute_steady_state_throughput(Run.from_config(config))
    title = f"continued pretraining of {Path(str(config.model.pretrained)).name}, batch size {config.train.batch_size}"

    compile_modes = [] if options.eager else COMPILE_MODES
    setups = {"eager": []} | {f"compiled ({mode})": [f"--compile={mode}"] for mode in compile_modes}
    throughputs = {
        name: measure_trainer_throughput(*overrides, "--sparse-head", *flags) for name, flags in setups.items()
    }
    note = "the reference: " + ", ".join(f"{name} {value:,.0f}" for name, value in throughputs.items())
    goal = GPU_GOAL if has_gpu else CPU_GOAL
    yield Result(title, "Trainer with a sparse MLM head", throughput, max(throughputs.values()), "tokens/s", goal, note)
    stock_throughput = measure_trainer_throughput(*overrides)
    yield Result(title, "Trainer with the stock MLM head, eager", throughput, stock_throughput, "tokens/s")
