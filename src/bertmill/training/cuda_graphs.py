"""Captures CUDA graphs, and caches them by the shapes of their inputs. Training and inference share this."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_ALIGNMENT_BYTES = 64
_MAX_CACHED_CAPTURES = 128


class StaticInputs:
    """Holds nested tuples and dicts of inputs at fixed device addresses, in one buffer.

    Tensors and floats become tensors on the device. Any other value is a constant of the graph.
    """

    def __init__(self, inputs: Any, device: torch.device) -> None:
        leaves, structure = tree_flatten(inputs)
        self._leaf_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor | float)]
        tensors = [torch.as_tensor(leaves[index]) for index in self._leaf_indices]
        sizes = (tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in tensors)
        *self._offsets, total_size = accumulate(sizes, initial=0)
        self._buffer = torch.empty(total_size, dtype=torch.uint8, device=device)
        for index, tensor, offset in zip(self._leaf_indices, tensors, self._offsets, strict=True):
            view = self._buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            # torch.compile would otherwise guard on the size of the buffer.
            leaves[index] = view.detach()
        self.on_device = tree_unflatten(leaves, structure)
        self.load(inputs)

    @property
    def byte_count(self) -> int:
        return len(self._buffer)

    def load(self, inputs: Any) -> None:
        """Overwrite `on_device` with `inputs` of the same shapes, in one asynchronous host-to-device copy."""
        leaves = tree_leaves(inputs)
        # torch reuses pinned memory only after the copy from it has completed.
        staging_buffer = torch.empty(self.byte_count, dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        staging_bytes = staging_buffer.numpy()
        for index, offset in zip(self._leaf_indices, self._offsets, strict=True):
            leaf = leaves[index]
            array = leaf.numpy() if isinstance(leaf, Tensor) else np.float32(leaf)
            staging_bytes[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        self._buffer.copy_(staging_buffer, non_blocking=True)


class GraphRecorder:
    """Records a computation as consecutive graphs. All graphs of one recorder share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the block on the capture stream, for which cuBLAS must allocate a workspace before the first capture."""
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    @contextmanager
    def capture(self) -> Iterator[list[torch.cuda.CUDAGraph]]:
        """Capture the block without executing it, and yield the list that receives its graphs."""
        # The allocator cannot release cached memory during a capture.
        torch.cuda.empty_cache()
        graphs: list[torch.cuda.CUDAGraph] = []
        self._graphs = graphs
        with self.use_stream():
            self._begin_graph()
            try:
                yield graphs
                graphs[-1].capture_end()
            except BaseException:
                self._abort_graph()
                raise

    def start_next_graph(self) -> None:
        """End the current graph, so that the host can act between it and the next one."""
        self._graphs[-1].capture_end()
        self._begin_graph()

    def _begin_graph(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # NCCL's watchdog calls CUDA from another thread, which must not invalidate the capture.
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _abort_graph(self) -> None:
        try:
            self._graphs[-1].capture_end()
        except RuntimeError:
            # Some torch versions leave the allocator capturing, so that it would never release cached memory again.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
                torch._C._cuda_releasePool(self._stream.device.index, self._pool)
        # After an invalid capture, the random number generator is unusable until another capture has ended.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self._stream.device)
        graph.capture_end()


@dataclass(frozen=True)
class Capture[Outputs]:
    inputs: StaticInputs
    graphs: list[torch.cuda.CUDAGraph]
    outputs: Outputs  # They are valid until any graph of the same cache is replayed again.


class GraphCache[Outputs]:
    """Captures `function` once for each set of input shapes.

    `function` takes the inputs on the device, and a callback that starts the next graph.
    """

    def __init__(self, function: Callable[[Any, Callable[[], None]], Outputs], device: torch.device) -> None:
        self._function = function
        self._device = device
        self.clear()

    def clear(self) -> None:
        self._captures: dict[Hashable, Capture[Outputs]] = {}
        self._recorder = GraphRecorder(self._device)

    def load(self, inputs: Any) -> Capture[Outputs]:
        """Return the capture for the shapes of `inputs`, which it is then ready to be replayed on."""
        key_leaves = (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor | int))
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in key_leaves)
        if capture := self._captures.get(key):
            capture.inputs.load(inputs)
            return capture
        capture = self._capture(StaticInputs(inputs, self._device))
        self._captures[key] = capture
        return capture

    def _capture(self, inputs: StaticInputs) -> Capture[Outputs]:
        is_largest = all(inputs.byte_count > capture.inputs.byte_count for capture in self._captures.values())
        if is_largest or len(self._captures) == _MAX_CACHED_CAPTURES:
            # Larger activations would not fit into the pool's blocks, so the pool would hold them in addition.
            self.clear()
        # This run compiles and autotunes the kernels, which a capture cannot do.
        with self._recorder.use_stream():
            self._function(inputs.on_device, lambda: None)
        with self._recorder.capture() as graphs:
            outputs = self._function(inputs.on_device, self._recorder.start_next_graph)
        return Capture(inputs, graphs, outputs)


def get_constants(inputs: Any) -> tuple[int, ...]:
    """Return the integers in `inputs`, such as `max_seqlen`, which select the kernels of a graph."""
    return tuple(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, int))
