"""vLLM, driven step by step in its actor's process."""

import logging
import os
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl.config.generation import HOTTEST_OF_VLLM
from nemo_rl.distributed.slot import Slot
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.generation.interface import EngineSpec, Progress, Request
from nemo_rl.models.generation.vllm import settings
from nemo_rl.models.generation.vllm.media import engine_input, follow_positions
from nemo_rl.models.huggingface import blank_model, load_model_config, sees
from nemo_rl.models.origin import locate
from nemo_rl.models.precision import compute_dtype


class VllmEngine:
    def __init__(self, spec: EngineSpec, slot: Slot) -> None:
        os.environ.update(settings.ENVIRONMENT, VLLM_HOST_IP=slot.host)  # before vLLM is imported
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import vllm

        from nemo_rl.models.generation.vllm import executor, transfer

        for name, starts in settings.NOISE.items():
            logging.getLogger(name).addFilter(partial(_is_not, starts))
        options = spec.options.vllm_cfg
        if unknown := options.engine_kwargs.keys() - {field.name for field in fields(vllm.EngineArgs)}:
            raise UserError(f"generation.vllm_cfg.engine_kwargs: vLLM has no argument {', '.join(sorted(unknown))}")
        dtype = compute_dtype(spec.precision, slot.device)
        self._vllm = vllm
        self._can_sleep = slot.device.type == "cuda"
        self._asleep = False
        self._processor = spec.recipe.processor()
        self._blank = blank_model(spec.recipe.config(), dtype, "meta")
        arguments = settings.arguments(spec)
        if self._can_sleep and torch.cuda.get_per_process_memory_fraction(slot.device) < 1:
            arguments["enable_extensible_kv_cache"] = False  # which would replace the worker's limit with its own
        self._engine: Any = vllm.LLM(
            model=locate(spec.recipe.name).architecture,
            hf_overrides=_changes(self._blank.config, load_model_config(spec.recipe.name)),
            dtype=str(dtype).removeprefix("torch."),
            enable_sleep_mode=self._can_sleep,
            weight_transfer_config=vllm.config.WeightTransferConfig(backend=transfer.NAME),
            distributed_executor_backend=executor.LockstepExecutor if slot.world_size > 1 else "uni",
            **arguments,
        ).llm_engine
        # Whatever it is told, `min_tokens` would hold back the end tokens of the model's generation config too.
        self._engine.input_processor.generation_config_fields = {}
        self._engine.apply_model(partial(follow_positions, self._blank))
        self.sleep()

    def add(self, request: Request) -> None:
        sampling = request.sampling
        params = self._vllm.SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=min(sampling.temperature, HOTTEST_OF_VLLM),
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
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
        if sampling.temperature > HOTTEST_OF_VLLM:  # only the constructor objects, and FIRE needs more
            params.temperature = sampling.temperature
        if request.media and self._processor:
            prompt = engine_input(request, self._processor, self._engine.renderer)
        else:
            prompt = self._vllm.inputs.tokens_input(list(request.tokens))
        self._engine.add_request(str(request.id), prompt, params)

    def abort(self, ids: set[int]) -> None:
        self._engine.abort_request([str(key) for key in ids])

    def step(self) -> dict[int, Progress]:
        if not self._engine.has_unfinished_requests():
            return {}
        return {int(out.request_id): _progress(out.outputs[0]) for out in self._engine.step()}

    def begin_load(self) -> None:
        self._drain()
        if self._asleep:
            self._engine.wake_up(["weights"])
        self._engine.collective_rpc("start_weight_update")

    def load(self, weights: dict[str, Tensor]) -> None:
        # vLLM reads the names in a checkpoint's files, where a model's experts, for one, are separate tensors.
        self._engine.collective_rpc(
            "update_weights", args=({"weights": revert_weight_conversion(self._blank, weights)},)
        )

    def finish_load(self, version: int) -> None:
        self._engine.collective_rpc("finish_weight_update")
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM kept prefixes that were computed with the weights before")
        if self._processor:
            self._engine.reset_encoder_cache()
        self._engine.set_weight_version(str(version))
        if (confirmed := self._engine.get_weight_version()) != str(version):
            raise RunError(f"vLLM has the weights of version {confirmed}, and was sent those of {version}")

    def sleep(self) -> None:
        if self._can_sleep:
            self._drain()
            self._engine.sleep(level=2)  # drops the weights too, as new ones come before the next request
            self._asleep = True

    def _drain(self) -> None:
        """vLLM schedules ahead, so passes for requests that have ended may still be under way."""
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()


def _is_not(starts: tuple[str, ...], record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(starts)


def _changes(config: Any, original: Any) -> dict[str, Any]:
    """What new tokens and the user have changed. An adapter's own new tokens are not in the files that vLLM reads."""
    ours, theirs = config.get_text_config().to_dict(), original.get_text_config().to_dict()
    changed = [name for name in theirs if ours[name] != theirs[name] and name != "dtype"]
    changes = {name: ours[name] for name in ["vocab_size", *changed]}
    return {"text_config": changes} if sees(config) else changes


def _progress(output: Any) -> Progress:
    if output.finish_reason not in (None, "stop", "length"):
        raise RunError(f"vLLM ended a request with the reason {output.finish_reason!r}")
    logprobs = [choices[token].logprob for token, choices in zip(output.token_ids, output.logprobs, strict=True)]
    return Progress(list(output.token_ids), logprobs, output.finish_reason is not None)
