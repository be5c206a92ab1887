"""One vLLM replica over several of our workers, which may be on different nodes.

Every rank runs the whole engine on the same requests, so their schedulers agree without a message between them. This
is how vLLM's `external_launcher` works, but that one refuses pipeline stages.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch.distributed as dist
from vllm.distributed.parallel_state import get_pp_group, get_world_group
from vllm.v1.executor.uniproc_executor import UniProcExecutor

_STEPS = ("execute_model", "sample_tokens")


class LockstepExecutor(UniProcExecutor):
    supports_pp = True

    def _distributed_args(self) -> tuple[str, int, int]:
        """The process group exists already, and each worker sees only its own GPU."""
        self.driver_worker.global_rank = dist.get_rank()
        return "env://", dist.get_rank(), 0

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        single_value: bool = False,
    ) -> Any:
        own = super().collective_rpc(method, timeout, args, kwargs, non_block=True, single_value=True)
        if own.done():
            own.result()  # an error must not wait for the other ranks
        if method in _STEPS:
            answer = _Deferred(partial(_from_the_last_stage, own))
        else:
            answer = own if single_value else _Deferred(partial(_from_all_ranks, own))
        return answer if non_block else answer.result()


class _Deferred(Future[Any]):
    """Ranks exchange a result only when the engine asks for it, so that a stage can begin the next batch meanwhile."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        super().__init__()
        self._fetch = fetch

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._fetch())
        return super().result()


def _from_the_last_stage(own: Future[Any]) -> Any:
    stages = get_pp_group()
    return stages.broadcast_object(own.result(), src=stages.world_size - 1)


def _from_all_ranks(own: Future[Any]) -> list[Any]:
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, own.result(), group=get_world_group().cpu_group)
    return results
