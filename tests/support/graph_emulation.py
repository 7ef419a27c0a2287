"""Emulates CUDA graphs on a CPU, so that the code that captures and replays them runs without a GPU.

Like a real graph, an emulated one repeats the recorded operators on the same memory and runs no Python code of the
model. A capture changes no existing tensor, and reading a value on the host makes it fail.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bertmill.distributed import device
from bertmill.training import cuda_graphs, working_weights
from support.synchronization import SYNCHRONIZING_OPERATORS

SEGMENT_SIZE = 4000  # It gives a tiny model several backward segments.


class EmulatedGraph:
    current = None

    def __init__(self):
        self.calls = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert EmulatedGraph.current is None
        EmulatedGraph.current = self

    def capture_end(self):
        assert EmulatedGraph.current is self
        EmulatedGraph.current = None

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, outputs in self.calls:
                for output, value in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if torch.is_tensor(output):
                        output.copy_(value)


class RecordingMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.overwritten_values = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if EmulatedGraph.current is None or function.is_view or function.namespace == "profiler":
            return function(*args, **kwargs)
        if function.overloadpacket.__name__ in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{function} is not permitted during a capture")
        for parameter, value in zip(function._schema.arguments, args, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten_values += [(tensor.data, tensor.clone()) for tensor in tree_leaves(value)]
        outputs = function(*args, **kwargs)
        call = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (function, args, kwargs, outputs))
        EmulatedGraph.current.calls.append(call)
        return outputs


@contextmanager
def record_stream(_stream):
    mode = RecordingMode()
    try:
        with mode:
            yield
    finally:
        for tensor, value in reversed(mode.overwritten_values):
            tensor.copy_(value)


def emulate_cuda_graphs(set_attribute=setattr):
    set_attribute(device, "_allows_graphs", lambda train_config, _: train_config.compile is not False)
    set_attribute(working_weights, "_SEGMENT_SIZE", SEGMENT_SIZE)
    set_attribute(torch.cuda, "CUDAGraph", EmulatedGraph)
    set_attribute(torch.cuda, "Stream", lambda stream_device: SimpleNamespace(device=stream_device))
    set_attribute(torch.cuda, "stream", record_stream)
    set_attribute(torch.cuda, "graph_pool_handle", lambda: None)
    set_attribute(torch.cuda, "synchronize", lambda: None)


def emulate_graphs_with_late_failure_on_rank_one():
    emulate_cuda_graphs()
    load = cuda_graphs.GraphCache.load

    def load_or_fail(cache, inputs):
        cache.load_count = getattr(cache, "load_count", 0) + 1
        if cache.load_count == 8 and os.environ["RANK"] == "1":
            raise RuntimeError("injected")
        return load(cache, inputs)

    cuda_graphs.GraphCache.load = load_or_fail
