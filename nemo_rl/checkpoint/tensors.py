"""A checkpoint's tensors on disk: safetensors files for each rank, with each shard's position in the header.

Any layout can read what any other wrote, and loading executes no code. `torch.distributed.checkpoint` cannot serve,
because its writers either use pickle or hold two more copies of the tensors in memory.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl.checkpoint.files import Checksums, seal
from nemo_rl.checkpoint.shards import Box, LazyTensor, Shard, Weights, box_at, size_of
from nemo_rl.errors import RunError, UserError

_FILE_BYTES = 1 << 30  # the size at which a rank starts a new file
_MAPPED_BYTES = 32 << 20  # open files are closed after this much was read


class SafetensorsReader:
    """Reads boxes from safetensors files.

    Mapped pages count as this process's memory, so no file stays open for long.
    """

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def list(self, path: Path) -> tuple[Weights, dict[str, str]]:
        """Return a file's tensors, without reading them, and its metadata."""
        with safe_open(path, "pt") as file:
            tensors = {}
            for key in file.keys():  # noqa: SIM118
                shape = tuple(file.get_slice(key).get_shape())
                tensors[key] = LazyTensor(shape, read=partial(self._read, path, key))
            return tensors, file.metadata()

    def _read(self, path: Path, key: str, box: Box) -> Tensor:
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = self._open[path].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAPPED_BYTES:
            self._open = {}
            self._mapped_bytes = 0
        return tensor[box]


def write_shards(contents: Mapping[Path, Iterable[Shard]], rank: int, in_background: bool) -> Future[Checksums]:
    """Write this rank's shards into each folder, and return a future of the files' checksums.

    The shards may be changed as soon as this returns, because a background save first copies them to the CPU.
    """
    if in_background:
        contents = {folder: _copy_to_cpu(shards) for folder, shards in contents.items()}

    def write() -> Checksums:
        written = Checksums()
        for folder, shards in contents.items():
            written |= _save_shards(shards, folder, rank)
        return written

    thread = ThreadPoolExecutor(1, "save")
    writing = thread.submit(write)
    thread.shutdown(wait=False)
    if not in_background:
        writing.result()
    return writing


def _copy_to_cpu(shards: Iterable[Shard]) -> list[Shard]:
    return [shard._replace(tensor=shard.tensor.to("cpu", copy=True)) for shard in shards]


def _save_shards(shards: Iterable[Shard], folder: Path, rank: int) -> Checksums:
    """Write shards to this rank's files. If several ranks hold the same shard, only one of them may pass it."""
    sealed = Checksums()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, group in enumerate(_group_into_files(shards)):
            tensors = {}
            header = {}
            for name, shape, box, tensor in group:
                start = [span.start for span in box]
                key = name if tensor.shape == shape else f"{name}@{start}"
                tensors[key] = tensor.cpu().contiguous()
                header[key] = json.dumps({"name": name, "shape": shape, "offsets": start})
            suffix = f".{number}" if number else ""
            path = folder / f"rank_{rank}{suffix}.safetensors"
            save_file(tensors, path, header)
            sealed[path] = seal(path)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {folder}: {error}") from error
    return sealed


def open_shards(folder: Path, expected: Mapping[str, Sequence[int]], *, strict: bool = True) -> Weights:
    """Open the saved tensors that have the expected names and shapes. Without `strict`, missing ones are left out."""
    files = SafetensorsReader()
    pieces = defaultdict(list)
    for path in sorted(folder.glob("rank_*.safetensors")):
        tensors, header = files.list(path)
        for key, tensor in tensors.items():
            entry = json.loads(header[key])
            name = entry["name"]
            if name not in expected:
                continue
            if entry["shape"] == list(expected[name]):
                pieces[name].append((box_at(entry["offsets"], tensor.shape), tensor))
            elif strict:
                raise UserError(f"{folder} belongs to another model: its {name} has the shape {entry['shape']}")
    weights = {}
    missing = []
    for name, shape in expected.items():
        saved_elements = sum(math.prod(size_of(box)) for box, _ in pieces[name])
        if saved_elements == math.prod(shape):
            weights[name] = LazyTensor.joined(shape, pieces[name])
        else:
            missing.append(name)
    if missing and strict:
        raise UserError(f"{folder} is damaged or belongs to another model: it lacks {', '.join(missing[:5])}")
    return weights


def _group_into_files(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    """Yield the shards in groups of about one file's size."""
    group = []
    size = 0
    for shard in shards:
        group.append(shard)
        size += shard.tensor.nbytes
        if size >= _FILE_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group
