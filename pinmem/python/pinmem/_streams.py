"""Which stream work goes to. DLPack does not say, so this asks the libraries that are imported."""

import contextlib
import sys
from typing import Any

# CUDA's legacy default stream, by the number that DLPack has for it too.
DEFAULT = 1


def handle_of(stream: Any) -> int:
    """The handle of a stream of any library, or of an integer that is one."""
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        # Its first drafts had an attribute, and later ones a method.
        stream = (protocol() if callable(protocol) else protocol)[1]
    # Older PyTorch and CuPy lack the protocol.
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise TypeError(f"a stream needs `__cuda_stream__`, or is a handle; {stream!r} is neither")
    return handle or DEFAULT


def current(library: str, gpu: int) -> int:
    """The stream that the calling thread has made current in "torch" or "cupy"."""
    cuda = sys.modules[library].cuda
    return handle_of(
        cuda.current_stream(gpu) if library == "torch" else cuda.get_current_stream(gpu)
    )


def likely_to_capture() -> list[int]:
    """This thread's current streams, and the one that `torch.cuda.graph` captures on any thread.

    CUDA has no way to list all captures.
    """
    streams = []
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    # Either may be half imported, or have no GPU.
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch and torch.cuda.is_initialized():
            streams.append(torch.cuda.current_stream())
            streams.append(torch.cuda.graph.default_capture_stream)
    with contextlib.suppress(AttributeError, RuntimeError):
        if cupy:
            streams.append(cupy.cuda.get_current_stream())
    return list({handle_of(it) for it in streams if it is not None} - {DEFAULT})
