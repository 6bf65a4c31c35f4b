"""Moves small arrays between the host and the device at every step, without making either wait for the other.

On a GPU, a kernel reads or writes pinned host memory directly. A `cudaMemcpyAsync` would hand the stream over to the
copy engine and back, which holds it up for tens of microseconds.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast._compat.tensors import current_stream, tensor_at
from tensorcast.utils.lru import LRUCache

MIN_BUFFER_BYTES = 4096
MAX_VIEWS = 8  # that a buffer remembers, because making one takes the host about as long as a launch
NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}
TORCH_TYPES = {np.dtype(numpy_type): torch_type for torch_type, numpy_type in NUMPY_TYPES.items()}

Download = Callable[[], np.ndarray]  # waits for the values


class _PinnedBuffer(NamedTuple):
    on_host: np.ndarray  # bytes
    on_device: Tensor  # the same bytes, as the GPU addresses them
    used: torch.cuda.Event  # recorded after the last kernel that reads or writes them
    recent_views: LRUCache[tuple[torch.dtype, tuple[int, ...]], tuple[np.ndarray, Tensor]]

    def views(self, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[np.ndarray, Tensor]:
        found = self.recent_views.get((dtype, shape))
        if found is None:
            on_host = self.on_host[:size].view(NUMPY_TYPES[dtype]).reshape(shape)
            with torch.inference_mode(False):
                found = self.recent_views[dtype, shape] = on_host, self.on_device[:size].view(dtype).view(shape)
        return found


def _wait_for_all(buffers: list[_PinnedBuffer]) -> None:
    for buffer in buffers:
        buffer.used.synchronize()


class Transfers:
    """Uploads and downloads for one device, in the order of its current stream. It takes the dtypes of NUMPY_TYPES."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._released: defaultdict[int, deque[_PinnedBuffer]] = defaultdict(deque)  # by size, oldest first
        self._buffers: list[_PinnedBuffer] = []
        weakref.finalize(self, _wait_for_all, self._buffers).atexit = False  # a kernel may still use them
        self._stream = torch.cuda.current_stream(device) if self._on_gpu else None

    def follow_stream(self) -> None:
        """If the caller has switched streams, make the new one wait for the work that is left on the old one."""
        if self._stream is not None and current_stream(self.device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._stream)
            self._stream = stream

    def upload(self, values: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Copy an array to the device, into `out` if that is given. The caller may change the array at once."""
        dtype = TORCH_TYPES[values.dtype]
        if out is None:
            out = torch.empty(values.shape, dtype=dtype, device=self.device)
        if not (self._on_gpu and values.size):
            return out.copy_(torch.from_numpy(values))
        buffer = self._take(values.nbytes)
        on_host, on_device = buffer.views(values.nbytes, dtype, values.shape)
        on_host[...] = values
        torch.add(on_device, 0, out=out)
        self._record_use(buffer)
        self._released[len(buffer.on_host)].append(buffer)
        return out

    def download(self, tensor: Tensor) -> Download:
        """Start copying a tensor to the host, as it is after the work that has been launched so far."""
        if not (self._on_gpu and tensor.numel()):
            values = tensor.to("cpu", copy=True).numpy()
            return lambda: values
        buffer = self._take(tensor.nbytes)
        on_host, on_device = buffer.views(tensor.nbytes, tensor.dtype, tuple(tensor.shape))
        torch.add(tensor, 0, out=on_device)
        self._record_use(buffer)

        def finish() -> np.ndarray:
            buffer.used.synchronize()
            return on_host.copy()

        weakref.finalize(finish, self._released[len(buffer.on_host)].append, buffer)
        return finish

    def _record_use(self, buffer: _PinnedBuffer) -> None:
        self.follow_stream()  # which is quicker than asking torch for a stream object
        buffer.used.record(self._stream)

    def _take(self, size: int) -> _PinnedBuffer:
        """Return a buffer of at least this many bytes, which no kernel is using."""
        size = max(1 << (size - 1).bit_length(), MIN_BUFFER_BYTES)
        released = self._released[size]
        if released and released[0].used.query():
            return released.popleft()
        with torch.inference_mode(False):
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            on_device = tensor_at(pinned.data_ptr(), size, self.device)
        self._buffers.append(_PinnedBuffer(pinned.numpy(), on_device, torch.cuda.Event(), LRUCache(MAX_VIEWS)))
        return self._buffers[-1]
