"""The pretraining peer of gpu.py: transformers, compiled as one graph in `reduce-overhead` mode (CUDA graphs).

It has a sparse MLM head, a vocabulary that is padded for the tensor cores, and a fused optimizer. All shapes are
static, so it compiles once. Its batches are bertmill's, and are on the GPU before the timing starts.
"""

import argparse
import math
import time
from collections.abc import Callable
from itertools import batched
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from bertmill.config.loading import load_configs
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.distributed.device import DeviceSetup
from bertmill.models.config import EncoderConfig
from bertmill.pipeline.pipeline import Pipeline
from bertmill.training.optimizers import build_optimizer
from running import report_throughput, wait_for_turn
from training_peer import update_weights
from transformers_peer import Inputs, TransformersReference

STEP_COUNT = 10
WARMUP_STEP_COUNT = 4
MIN_TIMED_SECONDS = 2
SIZE_MULTIPLE = 64
IGNORE_INDEX = -100
LEARNING_RATE = 1e-5


def round_up_size(size: int) -> int:
    return math.ceil(size / SIZE_MULTIPLE) * SIZE_MULTIPLE


class StaticReference(TransformersReference):
    """Selects the MLM targets by index. A boolean mask, as in the base class, would break the graph and synchronize."""

    def forward(self, batch: Inputs) -> Tensor:
        model = self.hf_model
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
        outputs = model.base_model(**inputs)
        target_states = outputs.last_hidden_state.flatten(0, 1).index_select(0, batch["target_indices"])
        if not self.has_nsp:
            return cross_entropy(model.decoder(model.head(target_states)), batch["target_labels"])
        mlm_logits, nsp_logits = model.cls(target_states, outputs.pooler_output)
        mlm_loss = cross_entropy(mlm_logits, batch["target_labels"])
        return mlm_loss + cross_entropy(nsp_logits, batch["next_sentence_label"])


def pad_to_static_shapes(batches: list[Inputs]) -> list[Inputs]:
    """Pad `batches` to the largest sequence length and target count among them, and add the targets' indices."""
    max_length = max(batch["labels"].shape[1] for batch in batches)
    max_target_count = round_up_size(max(int((batch["labels"] >= 0).sum()) for batch in batches))
    static_batches = []
    for batch in batches:
        padding = (0, max_length - batch["labels"].shape[1])
        static_batch = {name: pad(tensor, padding) if tensor.ndim == 2 else tensor for name, tensor in batch.items()}
        labels = pad(batch["labels"], padding, value=IGNORE_INDEX).flatten()
        # The targets sort first, and the positions that fill the remainder have the label IGNORE_INDEX.
        target_indices = labels.argsort(descending=True)[:max_target_count].sort().values
        static_batches.append(
            static_batch | {"target_indices": target_indices, "target_labels": labels[target_indices]}
        )
    return static_batches


def collate_steps(
    model: StaticReference, dataset: PretrainingDataset, device: torch.device
) -> tuple[list[tuple[Inputs, ...]], int]:
    """Return the micro-batches of each step, and their total number of non-padding tokens."""
    train = dataset.config.train
    micro_batch_size = train.micro_batch_size or train.batch_size
    batches = []
    token_count = 0
    for step in range(1, STEP_COUNT + 1):
        stream, example_indices = dataset.get_train_batch(step)
        token_count += stream.count_targets(example_indices).tokens
        rows = stream.collate_examples(example_indices).iter_examples()
        batches += [model.collate_rows(list(chunk), device) for chunk in batched(rows, micro_batch_size)]
    return list(batched(pad_to_static_shapes(batches), len(batches) // STEP_COUNT)), token_count


def compile_model(model: StaticReference, trace_only: bool) -> Callable:
    """Return the compiled model. Its first call compiles both passes, and waits for its turn before it runs either.

    So the peers hold no activations while they compile concurrently, and their kernels are autotuned on an idle GPU.
    """
    torch._functorch.config.force_non_lazy_backward_lowering = True

    def release_memory_and_wait(_arguments: object) -> None:
        # The callback would otherwise run again after each CUDA graph capture.
        torch._dynamo.callback_handler.remove_end_callback(release_memory_and_wait)
        torch.cuda.empty_cache()
        wait_for_turn()

    torch._dynamo.callback_handler.register_end_callback(release_memory_and_wait)
    options = {"backend": "aot_eager"} if trace_only else {"mode": "reduce-overhead"}
    return torch.compile(model, fullgraph=True, dynamic=False, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--trace-only", action="store_true", help="traces the model, but does not generate kernels")
    options = parser.parse_intermixed_args()
    [config] = load_configs(options.overrides)
    device_setup = DeviceSetup.from_config(config.train, allow_auto_compile=False)
    dataset = Pipeline(config).data.build_dataset()
    torch.manual_seed(config.seed)
    encoder_config = EncoderConfig.from_model_config(config.model, round_up_size(len(dataset.vocabulary)))
    model = StaticReference(encoder_config, config.objective.uses_sentence_pairs, sparse_head=True)
    optimizer = build_optimizer(model.to(device_setup.device).train(), config.optim)
    steps, token_count = collate_steps(model, dataset, device_setup.device)
    compute_loss = compile_model(model, options.trace_only)
    is_accumulating = len(steps[0]) > 1
    if is_accumulating:
        # Otherwise a gradient would be an output of the CUDA graph, which the next micro-batch overwrites.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def train_step(micro_batches: tuple[Inputs, ...]) -> Tensor:
        for batch in micro_batches:
            torch.compiler.cudagraph_mark_step_begin()
            with device_setup.autocast():
                loss = compute_loss(batch) / len(micro_batches)
            loss.backward()
        grad_norm = update_weights(model, optimizer, LEARNING_RATE, config.optim.clip_norm)
        optimizer.zero_grad(set_to_none=not is_accumulating)
        return grad_norm

    def time_steps() -> float:
        start_time = time.perf_counter()
        grad_norms = [train_step(micro_batches) for micro_batches in steps]
        # Reading a value synchronizes with the device.
        grad_norms[-1].item()
        return time.perf_counter() - start_time

    for micro_batches in steps[:WARMUP_STEP_COUNT]:
        train_step(micro_batches).item()
    durations = []
    while sum(durations) < MIN_TIMED_SECONDS:
        durations.append(time_steps())
    counters = torch._dynamo.utils.counters
    note = f"{counters['stats']['unique_graphs']} compiled graph"
    if counters["inductor"]["cudagraph_skips"]:
        note += ", WITHOUT CUDA graphs"
    report_throughput(token_count / median(durations), note)


if __name__ == "__main__":
    main()
