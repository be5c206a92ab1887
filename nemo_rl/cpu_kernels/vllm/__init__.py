"""Plain PyTorch in place of the CPU kernels that the official vLLM wheel lacks.

Only kernels are replaced. The scheduler, prefix cache, model code, weight loaders and sampler logic are vLLM's own.
Importing this package installs the kernels, and `vllm_settings` has the options that make vLLM import it.
"""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.worker.cpu_worker import CPUWorker

from nemo_rl.cpu_kernels.vllm import attention, experts, recurrent, sampling


class Worker(CPUWorker):
    """vLLM's own CPU worker. Naming it as `worker_cls` makes each of vLLM's processes import this package."""


attention.install()
experts.install()
recurrent.install()
sampling.install()
vars(torch.ops._C).update(
    gelu_new=lambda out, x: out.copy_(F.gelu(x, approximate="tanh")),
    init_cpu_memory_env=lambda nodes: None,
)
layer_utils.check_cpu_sgl_kernel = lambda *_: False  # so that linear layers use PyTorch's product
