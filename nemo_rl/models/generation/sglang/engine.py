"""One rank of an SGLang replica. Every rank runs a server process, and rank 0's server takes the calls for all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.interface import EngineSpec, Factors, Progress, Request
from nemo_rl.models.generation.remote.sglang import SglangClient, send_weights
from nemo_rl.models.generation.sglang import environment, registry, settings
from nemo_rl.models.generation.sglang.server import Server, free_port
from nemo_rl.models.huggingface import set_tied
from nemo_rl.models.origin import locate
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.remote_code import copy_code, has_own_code


class SglangEngine:
    """An `Engine` that starts an SGLang server, and drives it through an `SglangClient`."""

    def __init__(self, spec: EngineSpec, slot: Slot) -> None:
        options = spec.options.sglang_cfg
        self._slot = slot
        self._is_rank_0 = slot.rank == 0
        self._can_sleep = settings.can_sleep(spec, slot)
        self._model = registry.engine_model(spec.recipe.config())
        self._server = Server(show_log=not options.disable_log_stats)
        self._lora = settings.native_lora(spec, slot.device)
        self.applies_adapter = self._lora is not None
        self._is_updating = False
        dtype = compute_dtype(spec.precision, slot.device)
        self._client = SglangClient(self._model, self._server.http, slot.world_size, dtype, self.applies_adapter)
        try:
            self._start(spec)
            self.sleep()
        except BaseException:
            self.close()
            raise

    def _start(self, spec: EngineSpec) -> None:
        slot = self._slot
        folder = self._server.folder
        python = settings.given_python(spec) or environment.find_python()
        registry.check(spec.recipe.config(), python)  # a plan cannot, if the environment was not built yet
        # SGLang's Llama cannot tie weights across stages, so the last stage gets a copy of the embedding.
        untie = spec.options.sglang_cfg.pipeline_parallel_size > 1
        self._tied_copies = self._model.tied_weights if untie else {}
        _save_config(self._model, folder / "model", untie=untie)
        if has_own_code(spec.recipe.config()):
            copy_code(locate(spec.recipe.name).architecture, folder / "model")
        # On one machine the ranks meet in a file, as torch's TCP store listens on every interface.
        hosts, addresses = zip(*self._gather((slot.host, f"{slot.host}:{free_port(slot.host)}")), strict=True)
        file = self._gather(folder / "rendezvous")[0]
        rendezvous = f"file://{file}" if len(set(hosts)) == 1 else f"tcp://{addresses[0]}"
        arguments = settings.arguments(spec, slot, folder / "model") | {"dist_init_addr": addresses[0]}
        self._server.start(python, arguments, settings.variables(spec, slot, python, rendezvous))
        self._server.wait_until_ready("/ready" if self._is_rank_0 else "/health")

    def add(self, request: Request) -> None:
        if self._is_rank_0:
            self._client.add(request)

    def abort(self, ids: set[int]) -> None:
        self._client.abort(ids)

    def step(self) -> dict[int, Progress]:
        with self._server.with_server_log():
            return self._client.step()

    def begin_load(self) -> None:
        with self._all_ranks_wait():
            if self._is_rank_0:
                self._memory("resume", "weights")
                self._client.flush()

    def load(self, weights: dict[str, Tensor]) -> None:
        if not self._is_updating:
            self._is_updating = True
            with self._all_ranks_wait():
                if self._is_rank_0:
                    self._client.begin_load()
        copies = {copy: weights[name] for copy, name in self._tied_copies.items() if name in weights}
        send_weights(self._model, weights | copies, self._deliver)

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        assert self._lora
        self._finish_update()
        with self._all_ranks_wait():
            if self._is_rank_0:
                tensors = self._lora.peft_tensors(adapter, self._client.dtype)
                self._client.replace_adapter(tensors, self._lora.peft_config)

    def _finish_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            with self._all_ranks_wait():
                if self._is_rank_0:
                    self._client.end_load()

    def _deliver(self, piece: str) -> None:
        pieces = self._gather(piece)  # on GPUs, each piece is a handle to its own rank's memory
        with self._all_ranks_wait():
            if self._is_rank_0:
                self._client.update(pieces)

    def finish_load(self, version: int) -> None:
        if self._slot.device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()  # SGLang's key-value cache is about to need the memory
        self._finish_update()
        with self._all_ranks_wait():
            if self._is_rank_0:
                self._memory("resume", "kv_cache", "cuda_graph")
                self._client.publish(version)

    def sleep(self) -> None:
        with self._all_ranks_wait():
            if self._is_rank_0 and self._can_sleep:
                self._client.flush()
                self._memory("release", "weights", "kv_cache", "cuda_graph")

    def close(self) -> None:
        """Stop the server now, instead of when this process exits."""
        self._server.stop()

    def _memory(self, action: str, *parts: str) -> None:
        """Release or resume parts of SGLang's GPU memory."""
        if self._can_sleep:
            self._server.http.command(f"/{action}_memory_occupation", {"tags": parts})

    @contextmanager
    def _all_ranks_wait(self) -> Iterator[None]:
        """Make every rank wait for rank 0's call in the block, so that none frees its tensors early.

        If it fails, all fail.
        """
        try:
            with self._server.with_server_log():
                yield
        except Exception as error:
            self._gather(str(error))
            raise
        failure = self._gather(None)[0]
        if failure:
            raise RunError(failure)

    def _gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        values = [value] * self._slot.world_size
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values


def _save_config(model: EngineModel, folder: Path, *, untie: bool) -> None:
    """Write the model's config for SGLang, without end tokens."""
    config = model.config()
    config.eos_token_id = config.get_text_config().eos_token_id = None
    if untie:
        set_tied(config, False)
    config.save_pretrained(folder)
