"""Tests real DeepSpeed and DDP over gloo. To save start-up time, each launch runs a whole sweep."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from support.commands import EXACT_OVERRIDES, TINY_OVERRIDES, assert_close, assert_identical, run_torchrun
from support.fault_injection import set_overflowing_loss_scale
from support.processes import run_cli_forked, run_cli_on_ranks

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
SHARED_OVERRIDES = [*EXACT_OVERRIDES, "train.batch_size=7", "train.checkpoint_every=5", "train.keep_checkpoints=9"]
# Every strategy runs every variant.
VARIANT_OVERRIDES = {
    "baseline": [],
    "gradient_accumulation": ["train.micro_batch_size=2"],
    "gradient_checkpointing": ["train.activation_checkpointing=true"],
    "bf16": ["train.precision=bf16"],
    "fp16": ["train.precision=fp16"],
}
FP32_VARIANTS = ["baseline", "gradient_accumulation", "gradient_checkpointing"]


class StrategyHarness:
    """Trains named runs in one working directory."""

    def __init__(self, corpus, workdir):
        self.overrides = [*TINY_OVERRIDES, *SHARED_OVERRIDES, f"corpus.path={corpus}", f"workdir={workdir}"]

    def make_pipeline(self, name, *overrides):
        return Pipeline(load_configs([*self.overrides, f"name={name}", *overrides])[0])

    def get_run(self, name):
        return self.make_pipeline(name).run

    def train_in_process(self, name, *overrides):
        self.make_pipeline(name, *overrides).run_all()
        return self.get_run(name)

    def train_on_ranks(self, world_size, overrides_by_name):
        command_lines = [
            ["run", *self.overrides, f"name={name}", *overrides] for name, overrides in overrides_by_name.items()
        ]
        return run_cli_on_ranks(world_size, command_lines)

    def train_variants(self, variants):
        """Train each of `variants` in this process, and then on two ranks with every strategy."""
        for variant in variants:
            self.train_in_process(variant, *VARIANT_OVERRIDES[variant])
        overrides_by_name = {
            f"{strategy}-{variant}": [f"strategy={strategy}", *VARIANT_OVERRIDES[variant]]
            for strategy in STRATEGIES
            for variant in variants
        }
        return self.train_on_ranks(2, overrides_by_name)

    def create_interrupted_run(self, source_name, name, step):
        """Make the run `name` a copy of the run `source_name`, as if it had been killed after saving `step`."""
        run = self.get_run(name)
        if source_name != name:
            shutil.copytree(self.get_run(source_name).directory, run.directory)
        shutil.rmtree(run.export_directory)
        for directory in run.list_checkpoints():
            if directory > run.get_checkpoint_directory(step):
                shutil.rmtree(directory)


@pytest.fixture(scope="module")
def harness(corpus, tmp_path_factory):
    return StrategyHarness(corpus, tmp_path_factory.mktemp("strategies"))


@pytest.fixture(scope="module")
def fp32_sweep(harness):
    return harness.train_variants(FP32_VARIANTS)


@pytest.fixture(scope="module")
def mixed_precision_sweep(harness):
    return harness.train_variants(["baseline", "bf16", "fp16"])


@pytest.mark.parametrize("name_prefix", ["", *(f"{strategy}-" for strategy in STRATEGIES)])
@pytest.mark.parametrize("variant", FP32_VARIANTS)
def test_strategy_matches_single_process(harness, fp32_sweep, name_prefix, variant):
    assert_close(harness.get_run(name_prefix + variant), harness.get_run("baseline"))


def test_only_rank_zero_writes_output(fp32_sweep):
    assert len(fp32_sweep.stdout.splitlines()) == len(STRATEGIES) * 3
    assert fp32_sweep.stderr.count("on 2 × cpu with zero3") == 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_mixed_precision_approximates_single_process_fp32(harness, mixed_precision_sweep, strategy, precision):
    rows = harness.get_run(f"{strategy}-{precision}").read_metrics()
    expected_rows = harness.get_run("baseline").read_metrics()
    assert rows[0]["train/loss"] != expected_rows[0]["train/loss"]
    assert rows[0]["train/loss"] == pytest.approx(expected_rows[0]["train/loss"], rel=1e-3)
    assert rows[-1]["val/mlm_loss"] == pytest.approx(expected_rows[-1]["val/mlm_loss"], rel=0.01)
    assert rows[-1]["grad_norm"] == pytest.approx(expected_rows[-1]["grad_norm"], rel=0.15)
    assert ("skipped_steps" in rows[-1]) == (precision == "fp16")


@pytest.mark.slow
def test_resume_with_other_world_size_or_strategy_matches_uninterrupted_run(harness, mixed_precision_sweep):
    """The resharded runs use two ranks, then one, then two with another strategy. One more run resumes on three."""
    resharded_overrides = {}
    fp16_overrides = {}
    for strategy, other_strategy in zip(STRATEGIES, reversed(STRATEGIES), strict=True):
        resharded_name = f"resharded-{strategy}"
        harness.create_interrupted_run(f"{strategy}-baseline", resharded_name, 5)
        harness.train_in_process(resharded_name)
        harness.create_interrupted_run(resharded_name, resharded_name, 10)
        resharded_overrides[resharded_name] = [f"strategy={other_strategy}"]
        harness.create_interrupted_run(f"{strategy}-fp16", f"resumed-{strategy}", 5)
        fp16_overrides[f"resumed-{strategy}"] = [f"strategy={strategy}", *VARIANT_OVERRIDES["fp16"]]
    harness.create_interrupted_run("zero1-baseline", "three-ranks", 10)

    result = harness.train_on_ranks(2, resharded_overrides | fp16_overrides)
    assert result.stderr.count("resuming after step 10") == 4
    harness.train_on_ranks(3, {"three-ranks": ["strategy=zero3", "train.micro_batch_size=1"]})
    for name in [*resharded_overrides, "three-ranks"]:
        assert_close(harness.get_run(name), harness.get_run("baseline"))
    for strategy in STRATEGIES:
        assert_identical(harness.get_run(f"resumed-{strategy}"), harness.get_run(f"{strategy}-fp16"))


def test_muon_matches_single_process_and_resumes_across_strategies(harness):
    """Each strategy takes five steps, from the checkpoint of another. The odd size leaves ZeRO's shards unequal."""
    overrides = ["optim.name=muon", "model.feed_forward_size=37", "model.hidden_size=30", "train.steps=10"]
    reference_run = harness.train_in_process("muon", *overrides)
    for strategy in STRATEGIES:
        harness.create_interrupted_run("muon", f"muon-{strategy}", 5)
    harness.train_on_ranks(2, {f"muon-{strategy}": [*overrides, f"strategy={strategy}"] for strategy in STRATEGIES})
    expected_state = load_file(reference_run.final_checkpoint / "optimizer.safetensors")
    for strategy in STRATEGIES:
        run = harness.get_run(f"muon-{strategy}")
        assert_close(run, reference_run)
        state = load_file(run.final_checkpoint / "optimizer.safetensors")
        torch.testing.assert_close(state, expected_state, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", ["auto", "zero2"])
def test_fp16_skips_and_logs_overflowing_steps(harness, strategy):
    name = f"overflow-{strategy}"
    overrides = [f"name={name}", f"strategy={strategy}", "train.precision=fp16", "train.checkpoint_every=1"]
    run_cli_forked("run", *harness.overrides, *overrides, before=set_overflowing_loss_scale)
    rows = harness.get_run(name).read_metrics()
    assert [(row["skipped_steps"], row["loss_scale"]) for row in rows[:2]] == [(1, 2**25), (2, 2**24)]
    assert rows[-1]["skipped_steps"] < 15
    assert 0.5 < rows[-1]["grad_norm"] < 10


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_on_all_gpus_matches_single_gpu(corpus, tmp_path, strategy):
    harness = StrategyHarness(corpus, tmp_path)
    result = run_torchrun("gpu", "run", *harness.overrides, "name=all", f"strategy={strategy}")
    assert "eager mode" not in result.stderr
    assert_close(harness.get_run("all"), harness.train_in_process("one", "train.devices=1"))
