"""Turns other libraries' arrays into DLPack capsules, and chooses the stream that suits them."""

import sys
from collections.abc import Iterable
from typing import Any, Protocol

from pinmem import _streams

# DLPack's kinds of device that have streams, CUDA's own and its managed memory.
ON_GPU = (2, 13)
# The stream that tells a library to order nothing.
UNORDERED = -1


class Array(Protocol):
    """An array of any library that has DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


Arrays = Array | Iterable[Array]


class Exporter:
    """Exports the arrays of one call.

    The call's stream is the given one, or else the current one of the first library with an array on
    a GPU. Any other library is told to have that stream follow its own work on its arrays.
    """

    def __init__(self, stream: object = None) -> None:
        self._stream = None if stream is None else _streams.handle_of(stream)
        self._unordered = set() if stream is None else {"torch", "cupy"}
        self._torch: Any = sys.modules.get("torch")
        self._tensor = getattr(self._torch, "Tensor", ())
        self._cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())

    @property
    def stream(self) -> tuple[int, int | None]:
        """The handle, once the arrays have been exported, and its GPU if they do not tell that."""
        if self._stream is None and self._torch and self._torch.cuda.is_initialized():
            # All are on the host, where PyTorch's current stream may have work on pinned ones.
            gpu = self._torch.cuda.current_device()
            return _streams.current("torch", gpu), gpu
        return self._stream or _streams.DEFAULT, None

    def all(self, argument: str, arrays: Any) -> list[object]:
        """The capsules of one array or of many."""
        return [self.one(it, argument, index) for index, it in enumerate(_listed(argument, arrays))]

    def written(self, argument: str, arrays: Any) -> list[object]:
        """Like `all`, and tells autograd that the tensors change, as `copy_` does."""
        arrays = _listed(argument, arrays)
        if tensors := [it for it in arrays if isinstance(it, self._tensor)]:
            self._torch.autograd.graph.increment_version(tensors)
        return self.all(argument, arrays)

    def one(self, array: Any, name: str, index: int | None = None) -> object:
        try:
            if isinstance(array, self._tensor):
                return self._of_tensor(array)
            if hasattr(array, "__dlpack_device__"):
                return self._by_protocol(array)
            problem = f"a {type(array).__name__} has no DLPack"
        except (BufferError, RuntimeError) as error:
            problem = str(error).partition("\n")[0]
        place = name if index is None else f"{name}[{index}]"
        raise ValueError(f"{place} cannot be used: {problem}")

    def _of_tensor(self, tensor: Any) -> object:
        if tensor.is_conj() or tensor.is_neg():
            raise BufferError("its memory does not hold its values; call `resolve_conj` or `clone`")
        if tensor.is_cuda and (stream := self._stream_for("torch", tensor.get_device())) > 0:
            return tensor.detach().__dlpack__(stream=stream)
        # Several times as fast as `__dlpack__`, which also refuses parameters.
        return self._torch.utils.dlpack.to_dlpack(tensor)

    def _by_protocol(self, array: Any) -> object:
        kind, gpu = array.__dlpack_device__()
        library = "cupy" if isinstance(array, self._cupy_array) else None
        stream = self._stream_for(library, gpu) if kind in ON_GPU else None
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
        except TypeError:
            # The protocol's way to meet a library from before its version 1.
            return array.__dlpack__(stream=stream)

    def _stream_for(self, library: str | None, gpu: int) -> int:
        if self._stream is None:
            self._stream = _streams.current(library, gpu) if library else _streams.DEFAULT
            self._unordered = {library} if library else set()
        return UNORDERED if library in self._unordered else self._stream


def _listed(argument: str, arrays: Any) -> list[Any]:
    if isinstance(arrays, str | bytes | bytearray | memoryview | dict):
        raise TypeError(f"{argument} must be arrays, not a {type(arrays).__name__}")
    return [arrays] if hasattr(arrays, "__dlpack_device__") else list(arrays)
