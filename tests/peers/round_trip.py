"""Checks that pinmem and Python's safetensors read each other's files, with a real model.

    python3 round_trip.py CHECKPOINT_LOADER

The argument is a build of that example, which needs a GPU or the simulator. This script needs
numpy, safetensors and huggingface_hub, and downloads 353 MB once.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy
from huggingface_hub import hf_hub_download, split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

MODEL = "distilbert/distilgpt2"
METADATA = {"format": "pt"}

Tensors = dict[str, Any]


def oddities() -> Tensors:
    """What the model lacks: other types, sizes that align with nothing, and awkward names."""
    types = ["bool", "uint8", "int8", "int16", "uint16", "float16", "int32", "int64", "float64"]
    tensors = {f'"{name}" é': numpy.arange(21).reshape(3, 7).astype(name) for name in types}
    return tensors | {"scalar": numpy.array(2.5, "float32"), "empty": numpy.zeros((0, 4), "int32")}


def save_shards(tensors: Tensors, index: Path) -> None:
    """Saves as transformers does."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="theirs{suffix}.safetensors",
        max_shard_size="100MB",
    )
    for shard, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, index.with_name(shard), METADATA)
    index.write_text(
        json.dumps({"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    )


def check(path: Path, expected: Tensors) -> None:
    """Reads a file or an index with Python's safetensors, and compares every tensor."""
    files = dict.fromkeys(expected, path.name)
    if path.suffix == ".json":
        files = json.loads(path.read_text())["weight_map"]
    if files.keys() != expected.keys():
        raise SystemExit(f"{path.name} lists the wrong tensors")
    for shard in set(files.values()):
        with safe_open(path.with_name(shard), "numpy") as file:
            listed = {name for name in files if files[name] == shard}
            if set(file.keys()) != listed or file.metadata() != METADATA:
                raise SystemExit(f"{shard} has the wrong tensors or metadata")
            for name in listed:
                ours, theirs = file.get_tensor(name), expected[name]
                same_kind = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if not same_kind or ours.tobytes() != theirs.tobytes():
                    raise SystemExit(f"{name!r} in {shard} differs from the original")
    print(f"{path.name}: {len(expected)} tensors in {len(set(files.values()))} files agree")


def main(example: str) -> None:
    published = hf_hub_download(MODEL, "model.safetensors")
    model = load_file(published)
    with tempfile.TemporaryDirectory() as folder:
        theirs = Path(folder, "theirs.safetensors.index.json")
        save_shards(model | oddities(), theirs)

        def copy(source: Path | str, name: str, *shards: str) -> Path:
            command = [example, str(source), str(Path(folder, name)), *shards]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return Path(folder, name)

        check(copy(published, "ours.safetensors.index.json", "4"), model)
        check(copy(theirs, "ours.safetensors"), model | oddities())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
