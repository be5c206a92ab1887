"""A vLLM executor for one replica that spans several of our workers, which may be on different nodes.

Every rank runs the whole engine on the same requests, so their schedulers agree without communicating. vLLM's
`external_launcher` works the same way, but does not support pipeline parallelism.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch.distributed as dist
from vllm.distributed.parallel_state import get_pp_group, get_tp_group, get_world_group
from vllm.v1.executor.uniproc_executor import UniProcExecutor

_MODEL_STEP_METHODS = ("execute_model", "sample_tokens")


class LockstepExecutor(UniProcExecutor):
    """Runs this rank's vLLM worker in this process, and exchanges results with the other ranks."""

    supports_pp = True

    def _distributed_args(self) -> tuple[str, int, int]:
        """Return the init method, the rank and the local rank.

        The group already exists, and each worker sees one GPU.
        """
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
        local_result = super().collective_rpc(method, timeout, args, kwargs, non_block=True, single_value=True)
        if local_result.done():
            local_result.result()  # raise an error now, without waiting for the other ranks
        if method in _MODEL_STEP_METHODS:
            answer = _Deferred(partial(self._step_result, local_result))
        else:
            answer = local_result if single_value else _Deferred(partial(_from_all_ranks, local_result))
        return answer if non_block else answer.result()

    def _step_result(self, local_result: Future[Any]) -> Any:
        """Return the last stage's result. Every rank's scheduler needs the routes, which only the first one keeps."""
        stages = get_pp_group()
        result = stages.broadcast_object(local_result.result(), src=stages.world_size - 1)
        if result is not None and self.vllm_config.aux_output_config.enabled:
            routes = [result.aux_output_connector_output]
            dist.broadcast_object_list(routes, group=get_tp_group().cpu_group, group_src=0)
            result.aux_output_connector_output = routes[0]
        return result


class _Deferred(Future[Any]):
    """A future that exchanges its result only when asked, so that a pipeline stage can start its next batch."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        super().__init__()
        self._fetch = fetch

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._fetch())
        return super().result()


def _from_all_ranks(local_result: Future[Any]) -> list[Any]:
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, local_result.result(), group=get_world_group().cpu_group)
    return results
