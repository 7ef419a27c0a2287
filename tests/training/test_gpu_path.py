"""The properties that keep a GPU busy. The tests without the `gpu` marker check them on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode

from bertmill.models.bert import BertEncoder
from bertmill.models.config import BertConfig
from bertmill.models.packing import pack_sequences
from bertmill.objectives.base import ObjectiveBatch
from bertmill.pretrain.model_builders import build_model
from bertmill.training.acceleration import compile_model
from bertmill.training.module import TrainingModule
from support.synchronization import SYNCHRONIZING_OPERATORS, forbid_cuda_synchronization

for_each_architecture = pytest.mark.parametrize("model_name", ["bert_tiny", "modern_mini"])


def use_backend(monkeypatch, backend, **settings):
    """Make torch.compile use `backend`, without Inductor's options."""
    compile_function = partial(torch.compile, backend=backend, **settings)
    monkeypatch.setattr(torch, "compile", lambda method, dynamic, options: compile_function(method, dynamic=dynamic))


def load_batch(dataset, step):
    stream, example_indices = dataset.get_train_batch(step)
    return ObjectiveBatch.from_examples(stream.collate_examples(example_indices))


def compute_loss_and_gradients(model, batch):
    target_counts = {"mlm": len(batch.labels), "nsp": len(batch.next_sentence_labels)}
    loss = sum(summed_loss / target_counts[target] for target, summed_loss in model(batch).items())
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@for_each_architecture
@pytest.mark.parametrize("is_static", [False, True])
def test_layers_compile_without_graph_breaks_or_recompilation(make_pipeline, monkeypatch, model_name, is_static):
    pipeline = make_pipeline(f"model={model_name}")
    dataset = pipeline.data.build_dataset()
    eager_model = build_model(pipeline.config, dataset)
    compiled_model = build_model(pipeline.config, dataset)
    torch.compiler.reset()
    use_backend(monkeypatch, "aot_eager", fullgraph=True)
    compile_model(compiled_model, is_static)
    stream, _ = dataset.get_train_batch(1)
    batches = [ObjectiveBatch.from_examples(stream.collate_examples(range(size))) for size in (9, 13, 20, 30)]
    if is_static:
        batches = [batch.pad_to_capacity() for batch in batches]
    assert len({len(batch.inputs.input_ids) for batch in batches}) > 2
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compute_loss_and_gradients(compiled_model, batches[0])
    compute_loss_and_gradients(compiled_model, batches[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in batches:
            expected = compute_loss_and_gradients(eager_model, batch)
            torch.testing.assert_close(compute_loss_and_gradients(compiled_model, batch), expected)


def test_compiled_layer_is_not_split_under_ddp(monkeypatch):
    """Inductor fails on a layer with dropout if Dynamo splits it at DDP's gradient buckets (pytorch#197420)."""
    sizes = {"hidden_size": 768, "heads": 12, "feed_forward_size": 3072, "max_positions": 8}
    encoder = BertEncoder(BertConfig(vocab_size=8, layers=1, dropout=0.1, **sizes), with_pooled_output=False)
    torch.compiler.reset()
    graphs = []
    use_backend(monkeypatch, lambda graph, _: graphs.append(graph) or graph.forward)
    compile_model(encoder)
    batch = pack_sequences(np.arange(8), np.zeros(8, int), np.array([8]), np.ones(8, bool))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.nn.parallel.DistributedDataParallel(encoder)(batch)
    finally:
        torch.distributed.destroy_process_group()
    assert len(graphs) == 1


class ForbidSynchronizingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{function} would synchronize")
        return function(*args, **kwargs or {})


@for_each_architecture
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_step_has_no_host_synchronization(make_pipeline, monkeypatch, model_name, device):
    forbid_synchronization = forbid_cuda_synchronization if device == "cuda" else ForbidSynchronizingOperators
    training_step = TrainingModule.training_step
    results = []

    def run_guarded_step(module, batch):
        # A capture synchronizes, so a first call makes it.
        if module.uses_graphs:
            module._graphed_step.run_forward(batch, seed=0)
        with forbid_synchronization():
            results.append(training_step(module, batch))

    with forbid_synchronization(), pytest.raises(RuntimeError, match="synchroniz"):
        torch.ones((), device=device).item()
    monkeypatch.setattr(TrainingModule, "training_step", run_guarded_step)
    make_pipeline(f"model={model_name}", "train.steps=3", "train.micro_batch_size=4", "train.precision=bf16").pretrain()
    assert len(results) == 6


@pytest.mark.gpu
@for_each_architecture
@pytest.mark.parametrize("is_compiled", [False, True])
def test_loss_and_gradients_on_gpu_match_cpu(make_pipeline, model_name, is_compiled):
    pipeline = make_pipeline(f"model={model_name}")
    dataset = pipeline.data.build_dataset()
    model = build_model(pipeline.config, dataset)
    batch = load_batch(dataset, 1)
    expected = compute_loss_and_gradients(model, batch)
    if is_compiled:
        compile_model(model)
    actual = compute_loss_and_gradients(model.cuda(), move_data_to_device(batch, "cuda"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)
