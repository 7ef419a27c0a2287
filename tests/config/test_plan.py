import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup, get_wsd_schedule

from bertmill.config.loading import load_configs
from bertmill.config.plan import build_phases, compute_learning_rate, get_phase
from bertmill.config.resolution import resolve_config
from bertmill.config.schema import Config, TrainConfig
from bertmill.runtime.errors import UserError


def load_phases(*overrides):
    return build_phases(load_configs(["corpus.path=[a,b]", "model=modern_mini", *overrides])[0])


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd"])
def test_schedule_matches_transformers(name):
    """Steps count from 1 here, so a run of 50 steps is one of 51 in transformers, without its step at rate zero."""
    phases = load_phases(f"optim.schedule={name}", "train.steps=50", "optim.warmup_steps=5", "optim.lr=0.1")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = {
        "linear": lambda: get_linear_schedule_with_warmup(optimizer, 5, 51),
        "cosine": lambda: get_cosine_schedule_with_warmup(optimizer, 5, 51),
        "wsd": lambda: get_wsd_schedule(optimizer, 5, 11, num_stable_steps=35, decay_type="1-sqrt"),
    }[name]()
    for step in range(1, 51):
        assert compute_learning_rate(phases, step) == pytest.approx(0.1 * scheduler.lr_lambdas[0](step))


def test_stable_schedule_ignores_step_count_before_decay():
    plans = [load_phases("optim.schedule=wsd", f"train.steps={step_count}") for step_count in (500, 5000)]
    plans.append(load_phases("optim.schedule=constant", "train.steps=400"))
    for step in range(1, 401):
        assert len({compute_learning_rate(phases, step) for phases in plans}) == 1
    assert compute_learning_rate(plans[0], 400) == compute_learning_rate(load_phases("train.steps=500"), 50) / 2
    assert compute_learning_rate(plans[0], 401) < compute_learning_rate(plans[1], 401)


def test_phase_keeps_settings_of_previous_phase():
    first = "{steps:10,seq_len:256,weights:[1,2],mask_rate:0.3,final_mask_rate:0.2,batch_size:4,schedule:constant}"
    overrides = [f"phases=[{first},{{lr:0.5}},{{steps:4,schedule:linear}}]", "train.steps=20", "optim.warmup_steps=0"]
    phases = load_phases(*overrides, "optim.lr=1")
    assert [phase.steps for phase in phases] == [range(1, 11), range(11, 17), range(17, 21)]
    assert {(phase.seq_len, phase.weights, phase.batch_size) for phase in phases} == {(256, (1, 2), 4)}
    mask_rates = [get_phase(phases, step).mask_schedule.compute_mask_rate(step) for step in (1, 10, 11, 20)]
    assert mask_rates == [0.3, 0.2, 0.2, 0.2]
    rates = [compute_learning_rate(phases, step) for step in range(10, 21)]
    assert rates == [1] + [0.5] * 7 + [0.375, 0.25, 0.125]


def test_run_schedule_spans_phases_that_set_none():
    phases = load_phases("phases=[{steps:10},{seq_len:256}]", "train.steps=20")
    single_phase = load_phases("train.steps=20")
    for step in range(1, 21):
        assert compute_learning_rate(phases, step) == compute_learning_rate(single_phase, step)


@given(st.integers(10, 300), st.lists(st.floats(0.01, 0.3), max_size=3), st.integers(1, 40))
def test_phases_partition_steps(step_count, shares, batch_size):
    entries = [{"initial_batch_share": 0.1}, *({"share": share} for share in shares)]
    phases = build_phases(
        resolve_config(Config(train=TrainConfig(steps=step_count, batch_size=batch_size), phases=entries))
    )
    assert [step for phase in phases for step in phase.steps] == list(range(1, step_count + 1))
    assert all(1 <= earlier.batch_size <= later.batch_size <= batch_size for earlier, later in pairwise(phases))


def test_modernbert_recipe_scales_to_command_line_budget():
    phases = load_phases("pipeline=modernbert", "train.steps=40000", "phases.decay.weights=[1,3]")
    assert [phase.batch_size for phase in phases if phase.name == "ramp"][::7] == [768, 4608]
    stable, extension, decay = phases[-3:]
    assert (stable.steps, stable.seq_len, stable.rope_theta) == (range(1001, 34_001), 1024, 10_000)
    assert (len(extension.steps), extension.seq_len, extension.rope_theta) == (5000, 8192, 160_000)
    assert (stable.weights, decay.weights, decay.seq_len) == ((), (1, 3), 8192)
    rates = [compute_learning_rate(phases, step) for step in (34_000, 39_000, 39_500)]
    assert rates == pytest.approx([8e-4, 3e-4, 3e-4 * (1 - math.sqrt(500 / 1001))])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases=[{step:1}]"], "phases.1: unknown key “step”"),
        (["phases=[5]"], "expected a mapping"),
        (["phases=[{seq_len:2}]"], r"phases\.1\.seq_len=2 is invalid"),
        (["phases=[{seq_len:9000}]"], r"phases\.1\.seq_len=9000 exceeds the model's 8192"),
        (["phases=[{steps:1,tokens:5}]"], "expected one budget, got steps and tokens"),
        (["phases=[{},{}]"], "only one phase can take the rest"),
        (["phases=[{share:0.5},{share:0.5}]"], "one phase must have no budget"),
        (["phases=[{steps:5}]", "train.steps=7"], "Every phase has a budget"),
        (["phases=[{weights:[1]}]"], r"phases\.1\.weights=\[1\.0\] must have"),
        (["phases=[{name:a}]", "phases.b.steps=1"], "no phase “b”. The phases are: a"),
        (["phases=[{rope_theta:10}]", "model=bert_tiny"], "no RoPE"),
        (["phases=[{}]", "examples.long_share=0.1"], "cannot be combined"),
        (["train.tokens=1e6", "train.epochs=1"], "one budget, got train.tokens and train.epochs"),
        (["train.tokens=1e6", "train.steps=1"], r"Remove train\.steps"),
        (["optim.decay_fraction=0.5"], "only to optim.schedule=wsd"),
        (["train.skip_batches=5"], "only to a branch"),
    ],
)
def test_invalid_plan_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_phases(*overrides)
