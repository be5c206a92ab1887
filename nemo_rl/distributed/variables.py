"""Passing the user's environment variables to workers on a cluster that was already running.

They may hold secrets, so they travel as the arguments of a call. Ray would log a `runtime_env`.
"""

import os
from collections.abc import Mapping
from urllib.request import getproxies_environment

from nemo_rl.distributed import cuda_allocator
from nemo_rl.distributed.network import loopback_interface

_OURS = ("NRL_", "VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")
_HUB = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
_TORCH = ("NCCL_", "TORCH_NCCL_", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", *cuda_allocator.VARIABLES)
_STORAGE = ("FSSPEC_", "AWS_", "S3_", "S3FS_", "GOOGLE_", "GCS_", "GCSFS_", "STORAGE_EMULATOR_HOST", "AZURE_", "OSS_")
_PROXY_SCHEMES = ("http", "https", "all", "no")

# These describe one machine's hardware or identity, so a node that has its own keeps them.
_NODE_SPECIFIC = (
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_TOPO_FILE",
    "AWS_CONTAINER_",
    "AWS_ROLE_ARN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
)


def driver_variables() -> dict[str, str]:
    """Return the variables of this process that its workers should have too."""
    prefixes = (*_OURS, *_HUB, *_TORCH, *_STORAGE)
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    variables.pop("NCCL_HOSTID", None)  # NCCL would take all nodes for the same machine
    if variables.get("NCCL_SOCKET_IFNAME") == loopback_interface():  # left by an earlier run in this process
        del variables["NCCL_SOCKET_IFNAME"]
    for scheme, value in getproxies_environment().items():
        if scheme in _PROXY_SCHEMES:  # Set both spellings, or the node's own variable in the other case could win.
            variables[f"{scheme}_proxy"] = value
            variables[f"{scheme.upper()}_PROXY"] = value
    return variables


def adopt_variables(variables: Mapping[str, str]) -> None:
    """Set the driver's variables in a worker. huggingface_hub and fsspec read theirs when they are first imported."""
    node_no_proxy = getproxies_environment().get("no")
    for name, value in variables.items():
        if name.startswith(_NODE_SPECIFIC):
            os.environ.setdefault(name, value)
        elif name in cuda_allocator.VARIABLES:
            os.environ[name] = cuda_allocator.with_own_backend(value)
        elif name.lower() == "no_proxy" and node_no_proxy and "*" not in (value, node_no_proxy):
            hosts = [*value.split(","), *node_no_proxy.split(",")]
            os.environ[name] = ",".join(dict.fromkeys(hosts))
        else:
            os.environ[name] = value
