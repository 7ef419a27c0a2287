import copy

import pytest
import torch

from bertmill.config.schema import OptimConfig
from bertmill.models.config import BertConfig
from bertmill.models.heads import TaskModel
from bertmill.training.optimizers import build_optimizer
from bertmill.training.torch_engine import create_adam_state
from support.commands import EXACT_OVERRIDES, assert_graphed_run_matches_eager_mode

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1


def build_model_and_optimizer():
    torch.manual_seed(0)
    config = BertConfig(vocab_size=20, layers=2, hidden_size=16, heads=2, feed_forward_size=40, max_positions=8)
    model = TaskModel(config, num_labels=2, is_pooled=True)
    optimizer = build_optimizer(model, OptimConfig(name="muon", weight_decay=WEIGHT_DECAY), torch.float32)
    for group in optimizer.param_groups:
        group["lr"] = LEARNING_RATE
    for parameter in model.parameters():
        optimizer.state[parameter] = create_adam_state(parameter, 0)
    return model, optimizer


def is_layer_matrix(name, parameter):
    return ".layers." in name and parameter.ndim == 2


def compute_orthogonal_update(matrix):
    """Apply the Newton-Schulz polynomial to the singular values, in float64."""
    left_vectors, values, right_vectors = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (0.2 * max(matrix.shape) ** 0.5 * (left_vectors * values) @ right_vectors).float()


def test_muon_matches_its_equations_and_adamw_updates_the_rest():
    model, optimizer = build_model_and_optimizer()
    expected = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    momenta = {name: 0 for name, weight in expected.items() if is_layer_matrix(name, weight)}
    groups = [
        {"params": [weight], "weight_decay": WEIGHT_DECAY * (weight.ndim > 1)}
        for name, weight in expected.items()
        if name not in momenta
    ]
    adamw = torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.98), eps=1e-6)
    assert len(momenta) == 8
    for _ in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            expected[name].grad = parameter.grad.clone()
        optimizer.step()
        adamw.step()
        for name in momenta:
            gradient = expected[name].grad
            momenta[name] = 0.95 * momenta[name] + gradient
            matrices = (gradient + 0.95 * momenta[name]).chunk(3 if "qkv" in name else 1)
            update = torch.cat([compute_orthogonal_update(matrix) for matrix in matrices])
            expected[name] -= LEARNING_RATE * (update + WEIGHT_DECAY * expected[name])
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=2e-6)


def test_muon_update_approximates_torch_muon():
    model, optimizer = build_model_and_optimizer()
    weight = model.encoder.layers[0].expand.weight
    initial_weight = weight.detach().clone()
    reference_weight = initial_weight.clone()
    reference = torch.optim.Muon([reference_weight], LEARNING_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        reference_weight.grad = weight.grad.clone()
        optimizer.step()
        reference.step()
    # torch iterates in bf16.
    assert (weight - reference_weight).norm() < 0.03 * (initial_weight - reference_weight).norm()


@pytest.mark.parametrize("gradient", [torch.inf, torch.nan])
def test_step_with_found_inf_changes_nothing(gradient):
    model, optimizer = build_model_and_optimizer()
    for parameter in model.parameters():
        optimizer.state[parameter]["exp_avg"].normal_()
        parameter.grad = torch.full_like(parameter, gradient)
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    optimizer.grad_scale = torch.tensor(gradient)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], expected, rtol=0, atol=0)


def test_graphed_muon_matches_eager_mode(replayed_graphs, make_pipeline, capsys):
    overrides = [*EXACT_OVERRIDES, "optim.name=muon", "train.steps=6"]
    assert_graphed_run_matches_eager_mode(make_pipeline, overrides, replayed_graphs, capsys)
