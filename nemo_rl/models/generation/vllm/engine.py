"""The vLLM engine, which runs in its worker's process and is driven one step at a time."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.generation import HOTTEST_OF_VLLM
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.experts.routing import layers_with_experts
from nemo_rl.models.generation.engine_model import EngineModel
from nemo_rl.models.generation.interface import EngineSpec, Factors, Progress, Request
from nemo_rl.models.generation.vllm import settings
from nemo_rl.models.generation.vllm.media import engine_input, keep_windows_within_images, use_transformers_positions
from nemo_rl.models.generation.vllm.trace import RequestTrace, temperature_and_top_k
from nemo_rl.models.huggingface import skeleton
from nemo_rl.models.origin import locate
from nemo_rl.models.precision import compute_dtype
from nemo_rl.models.remote_code import copy_code, has_own_code
from nemo_rl.models.weights import download_model

# vLLM reports a request's tokens this many at a time. Reporting hundreds of requests at every step would take about as
# long as the GPU's own work.
_STREAM_INTERVAL = 32


class VllmEngine:
    """An `Engine` on vLLM's `LLMEngine`."""

    def __init__(self, spec: EngineSpec, slot: Slot) -> None:
        os.environ.update(settings.ENVIRONMENT, VLLM_HOST_IP=slot.host)  # before vLLM is imported
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import vllm

        from nemo_rl.models.generation.vllm import executor, lora, transfer

        for name, starts in settings.NOISE.items():
            logging.getLogger(name).addFilter(partial(_is_not_noise, starts))
        options = spec.options.vllm_cfg
        unknown = options.engine_kwargs.keys() - {field.name for field in fields(vllm.EngineArgs)}
        if unknown:
            raise UserError(f"generation.vllm_cfg.engine_kwargs: vLLM has no argument {', '.join(sorted(unknown))}")
        dtype = compute_dtype(spec.precision, slot.device)
        self._vllm = vllm
        self._can_sleep = slot.device.type == "cuda"
        self._asleep = False
        self._processor = spec.recipe.processor()
        self._model = EngineModel(spec.recipe.config())
        self._dtype = dtype
        self._is_updating = False
        self._step_failed = False
        self._reports_kept = spec.reports_kept
        self._routed_layers = list(layers_with_experts(skeleton(spec.recipe.config()))) if spec.reports_routes else []
        self._traces: dict[int, RequestTrace] = {}  # of the unfinished requests
        self._lora = settings.native_lora(spec, slot.device)
        self.applies_adapter = self._lora is not None
        self._lora_request = lora.REQUEST if self._lora else None
        self._has_a_fixed_base = self.applies_adapter and spec.has_a_fixed_base and not spec.adapted_experts
        self._keeps_base = False  # True once a sync has delivered the base
        arguments = {"stream_interval": _STREAM_INTERVAL} | settings.arguments(spec)
        if self._lora:
            lora.round_once()
            arguments |= settings.lora_arguments(self._lora)
        files = locate(spec.recipe.name).architecture
        if options.load_format != "dummy":
            download_model(spec.recipe.name, spec.recipe.key)
        if self._can_sleep and torch.cuda.get_per_process_memory_fraction(slot.device) < 1:
            arguments["enable_extensible_kv_cache"] = False  # it would replace the worker's memory limit with its own
        # A folder of its own also hides the other files from which vLLM would conclude that the model is quantised.
        self._config_folder = tempfile.TemporaryDirectory(prefix="vllm_config_")
        self._model.config().save_pretrained(self._config_folder.name)
        if has_own_code(spec.recipe.config()):
            copy_code(files, Path(self._config_folder.name))
        self._engine: Any = vllm.LLM(
            model=files,
            hf_config_path=self._config_folder.name,
            dtype=str(dtype).removeprefix("torch."),
            enable_sleep_mode=self._can_sleep,
            weight_transfer_config=vllm.config.WeightTransferConfig(backend=transfer.NAME),
            distributed_executor_backend=executor.LockstepExecutor if slot.world_size > 1 else "uni",
            **arguments,
        ).llm_engine
        # Otherwise `min_tokens` would also suppress the end tokens in the model's generation config.
        self._engine.input_processor.generation_config_fields = {}
        if self._processor:
            self._engine.apply_model(partial(use_transformers_positions, self._model.skeleton))
            self._engine.apply_model(keep_windows_within_images)
        self.sleep()

    def add(self, request: Request) -> None:
        if self._step_failed:
            # vLLM enters a block in its prefix cache when it schedules it, so some entries were never computed.
            self._clear_prefix_cache()
        sampling = request.sampling
        temperature = sampling.temperature
        top_k = sampling.top_k or 0
        if self._reports_kept:
            temperature, top_k = temperature_and_top_k(sampling, self._engine.model_config.get_vocab_size())
        params = self._vllm.SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=min(temperature, HOTTEST_OF_VLLM),
            top_p=sampling.top_p,
            top_k=top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            min_tokens=sampling.min_new_tokens,
            seed=request.seed,
            stop_token_ids=sorted(sampling.stop_tokens),
            ignore_eos=True,  # only our stop tokens stop it
            logprobs=0,
            detokenize=False,
            skip_clone=True,  # a deep copy would go through the constructor again
            output_kind=self._vllm.sampling_params.RequestOutputKind.DELTA,
        )
        # only the constructor enforces this limit, and FIRE sampling exceeds it
        if sampling.temperature > HOTTEST_OF_VLLM:
            params.temperature = sampling.temperature
        if request.media and self._processor:
            prompt = engine_input(request, self._processor, self._engine.renderer)
        else:
            prompt = self._vllm.inputs.tokens_input(list(request.tokens))
        self._engine.add_request(str(request.id), prompt, params, lora_request=self._lora_request)
        state = self._engine.output_processor.request_states[str(request.id)]
        if sampling.streamed:  # `SamplingParams.stream_interval` can only raise the engine's
            state.stream_interval = 1
        self._traces[request.id] = RequestTrace(
            state,
            routed_layers=self._routed_layers if sampling.traced else [],
            with_kept=self._reports_kept and sampling.traced and sampling.cuts_off,
        )

    def abort(self, ids: set[int]) -> dict[int, Progress]:
        states = self._engine.output_processor.request_states
        held_back = {key: _held_back(states[str(key)]) for key in ids if str(key) in states}
        self._engine.abort_request([str(key) for key in ids])
        traces = {key: self._traces.pop(key) for key in ids if key in self._traces}
        return {key: traces[key].added_to(progress) for key, progress in held_back.items() if progress.tokens}

    def step(self) -> dict[int, Progress]:
        if not self._engine.has_unfinished_requests():
            return {}
        try:
            outputs = self._engine.step()
        except Exception:
            self._step_failed = True
            raise
        new_tokens = {}
        for output in outputs:
            key = int(output.request_id)
            new_tokens[key] = self._traces[key].added_to(_progress(output.outputs[0]))
            if new_tokens[key].finished:
                del self._traces[key]
        return new_tokens

    def begin_load(self) -> None:
        self._drain()
        if self._asleep:
            self._engine.wake_up(["weights"])

    def load(self, weights: dict[str, Tensor]) -> None:
        if not self._is_updating:
            self._engine.collective_rpc("start_weight_update")
            self._is_updating = True
        self._engine.collective_rpc("update_weights", args=({"weights": self._model.as_in_files(weights)},))

    def load_adapter(self, adapter: dict[str, Factors]) -> None:
        from nemo_rl.models.generation.vllm.lora import replace_adapter

        assert self._lora
        self._finish_update()
        tensors = self._lora.peft_tensors(adapter, self._dtype)
        self._engine.collective_rpc(replace_adapter, args=(tensors, self._lora.peft_config))

    def finish_load(self, version: int) -> None:
        self._finish_update()
        self._keeps_base = self._has_a_fixed_base
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        self._clear_prefix_cache()
        if self._processor:
            self._engine.reset_encoder_cache()
        self._engine.set_weight_version(str(version))
        confirmed = self._engine.get_weight_version()
        if confirmed != str(version):
            raise RunError(f"vLLM has the weights of version {confirmed}, and was sent those of {version}")

    def weight_checksums(self) -> dict[str, str]:
        """Return a checksum of each of this rank's parameters, by vLLM's names."""
        checksums = self._engine.model_executor.driver_worker.compute_weight_checksums()
        return {name.rpartition(":")[2]: checksum for name, checksum in checksums.items()}  # without the ranks

    def sleep(self) -> None:
        if self._can_sleep:
            self._drain()
            # Level 1 moves the weights to the CPU. Level 2 drops them, as new ones come before the next request.
            self._engine.sleep(level=1 if self._keeps_base else 2)
            self._asleep = True

    def _clear_prefix_cache(self) -> None:
        """Forget every cached prefix, with its keys, its values and a hybrid's recurrent states."""
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM did not clear its prefix cache")
        self._step_failed = False

    def _finish_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            self._engine.collective_rpc("finish_weight_update")

    def _drain(self) -> None:
        """Finish the forward passes in flight.

        vLLM schedules ahead, so there may be some for requests that have ended.
        """
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()


def _is_not_noise(starts: tuple[str, ...], record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(starts)


def _progress(output: Any) -> Progress:
    if output.finish_reason not in (None, "stop", "length"):
        raise RunError(f"vLLM ended a request with the reason {output.finish_reason!r}")
    return Progress(list(output.token_ids), _logprobs(output.token_ids, output.logprobs), bool(output.finish_reason))


def _held_back(state: Any) -> Progress:
    """Return a request's tokens that vLLM has not reported yet because of `stream_interval`."""
    if state.stream_interval == 1:
        return Progress([], [], False)
    tokens = state.detokenizer.output_token_ids[state.sent_tokens_offset :]
    return Progress(tokens, _logprobs(tokens, state.logprobs_processor.logprobs[state.sent_tokens_offset :]), False)


def _logprobs(tokens: Sequence[int], choices: Sequence[Any]) -> list[float]:
    return [own[token].logprob for token, own in zip(tokens, choices, strict=True)]
