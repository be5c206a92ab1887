"""Run by SGLang's Python: has SGLang read what we would send it on a GPU, and prints what it understood."""

import inspect
import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import torch
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
from sglang.srt.managers import io_struct
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.utils.auth import AUTH_LEVELS
from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
from torch.multiprocessing import reductions

BODIES = {
    "/release_memory_occupation": io_struct.ReleaseMemoryOccupationReqInput,
    "/resume_memory_occupation": io_struct.ResumeMemoryOccupationReqInput,
}

given = json.load(sys.stdin)
types = {field.name: field.type for field in msgspec.structs.fields(ServerArgs)}
for name, value in given["arguments"].items():
    msgspec.convert(value, types[name])
assert set(given["reserved"]) <= types.keys(), set(given["reserved"]) - types.keys()

held, history = set(GPU_MEMORY_ALL_TYPES), []
for path, body in given["calls"]:
    assert path.partition("?")[0] in AUTH_LEVELS, path
    if path in BODIES:
        tags = set(BODIES[path](**body).tags)
        assert tags <= set(GPU_MEMORY_ALL_TYPES), tags
        held = held - tags if "release" in path else held | tags
    history.append([path, "all" if held == set(GPU_MEMORY_ALL_TYPES) else sorted(held)])

signature = inspect.signature(reductions.rebuild_cuda_tensor)
monkey_patch_torch_reductions()
reductions._rebuild_cuda_tensor_original = lambda *arguments: signature.bind(*arguments).arguments
with (
    patch.object(torch.cuda, "device_count", lambda: 2),
    patch.object(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"gpu-{index}")),
):
    ((name, handle),) = MultiprocessingSerializer.deserialize(given["piece"])
print(json.dumps({"history": history, "name": name, "handle": handle}, default=str))
