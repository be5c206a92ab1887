"""What a rehearsal puts in the place of CUDA, so that a CPU runs the same lines of nemo_rl as a GPU does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from gpu_parts.job import Job
from nemo_rl.models.generation.builtin import engine
from nemo_rl.models.generation.builtin.graph import can_be_graphed
from tests.support import cuda_on_cpu


@contextmanager
def cuda_stand_ins(job: Job) -> Iterator[None]:
    """In a rehearsal, stand in for FlashAttention and CUDA graphs. On a GPU, do nothing."""
    with ExitStack() as stack:
        if job.rehearse:
            stack.enter_context(cuda_on_cpu.flash_attention())
            stack.enter_context(cuda_on_cpu.cuda_graphs())
            gpu = torch.device("cuda", 0)
            stack.enter_context(patch.object(engine, "can_be_graphed", lambda model, _: can_be_graphed(model, gpu)))
        yield
