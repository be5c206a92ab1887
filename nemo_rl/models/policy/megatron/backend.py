"""The Megatron backend: Megatron Core's model, pipeline schedules, DDP and distributed optimizer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.checkpoint.shards import Block, cut
from nemo_rl.config.parallel import MegatronConfig
from nemo_rl.distributed.slot import Slot, ensure_process_group
from nemo_rl.errors import UserError
from nemo_rl.models.adapted_layers import add_trained_adapter
from nemo_rl.models.huggingface import LogitTransform, is_classifier, shapes_of
from nemo_rl.models.lora import Lora
from nemo_rl.models.policy.collectives import span
from nemo_rl.models.policy.head import Head
from nemo_rl.models.policy.interface import ModelSpec, Objective, Outputs, Part
from nemo_rl.models.policy.megatron.adapter import adapt
from nemo_rl.models.policy.megatron.experts import stacked_blocks
from nemo_rl.models.policy.megatron.layers import RowParams
from nemo_rl.models.policy.megatron.model import build_model, form_groups, transformer_config
from nemo_rl.models.policy.megatron.names import NameMap, cut_flat
from nemo_rl.models.policy.row import Row, RowMaker
from nemo_rl.models.policy.update_rules.choice import build_updater, hidden_matrices
from nemo_rl.models.precision import compute_dtype


class MegatronBackend:
    """One rank's part of a model under Megatron Core. It implements `Backend`, as `DTensorBackend` does.

    `original` is the transformers model without weights, which supplies the config, the tensor names and RoPE.
    """

    def __init__(self, spec: ModelSpec, slot: Slot, original: Any, lora: Lora | None) -> None:
        layout = spec.layout
        assert isinstance(layout, MegatronConfig)
        ensure_process_group(slot)
        self._groups = groups = form_groups(layout.sizes, spec.recipe.seed)
        config = original.config
        self._dtype = compute_dtype(spec.precision, slot.device)
        settings = transformer_config(config, layout, self._dtype, slot.device, recompute=spec.gradient_checkpointing)
        layers = layout.stages(config.num_hidden_layers)[groups.pp.rank()]
        matrices = hidden_matrices(spec, original, lora)
        if lora:  # the experts are built with their adapters, and `adapt` adds those of the linear layers
            for layer in lora.expert_targets:
                add_trained_adapter(original, layer, lora.options.rank, lora.scaling, lora.options.dropout)
        self.model = model = build_model(original, settings, layers, groups).to(slot.device)
        self.make_row = RowMaker.of(layout, spec.recipe, slot.device, groups.cp, groups.tp)
        self._rotary = original.base_model.rotary_emb.to(slot.device)
        self._padding = original.get_input_embeddings().padding_idx
        own = span(model.vocab_size, groups.tp)
        tokens = None if is_classifier(config) else range(own.start, min(own.stop, config.vocab_size))
        self._head = Head(
            LogitTransform.of(config), spec.temperature, tokens, groups.tp, groups.cp, spec.gradient_checkpointing
        )

        names = NameMap(config, shapes_of(original), layers, groups.tp, groups.ep)
        blocks = stacked_blocks(model, names)
        blocks |= {
            parameter: names.blocks(name, parameter)
            for name, parameter in model.named_parameters()
            if parameter not in blocks
        }
        blocks |= adapt(model, lora, names)
        for parameter, own_blocks in blocks.items():
            trains = {spec.trains(block.name, lora.shapes if lora else None) for block in own_blocks}
            if len(trains) > 1:
                fused = ", ".join(dict.fromkeys(block.name for block in own_blocks))
                raise UserError(
                    f"{spec.recipe.section}.frozen: Megatron fuses {fused} into one tensor, so name all or none of them"
                )
            parameter.requires_grad_(trains.pop())
            parameter.detach().zero_()  # no checkpoint sets the rows that pad the vocabulary
        blocks |= {buffer: names.blocks(name, buffer) for name, buffer in model.named_buffers() if names.source(name)}
        # `_add_optimizer` adds the trained parts, which are the distributed optimizer's shards.
        self.parts = [
            Part(parameter, partial(cut, own), trained=False, is_first_copy=self._is_first_copy(parameter, own))
            for parameter, own in blocks.items()
            if not parameter.requires_grad
        ]
        self._wrapped = model  # in DDP, if the model is trained
        self._distributed_optimizers: list[Any] = []
        if spec.optimizer:
            self._add_optimizer(blocks)
        self.updater = build_updater(spec, slot, self.parts, matrices)

    def infer(self, rows: Iterator[Row], count: int) -> list[Outputs]:
        self._set_training(False)

        def keep_outputs(row: Row, outputs: Outputs, non_loss_data: bool) -> Outputs:
            return outputs

        return self._run(rows, count, keep_outputs, forward_only=True, collect_non_loss_data=True)

    def accumulate(self, rows: Iterator[Row], count: int, objective: Objective, scale: float) -> None:
        self._set_training(True)
        self._wrapped.zero_grad_buffer()
        self.model.config.finalize_model_grads_func = partial(self._finalize, rows)
        self.model.config.grad_scale_func = lambda loss: loss * scale
        # Megatron averages over micro-batches and replicas, and the loss's weights already hold the normaliser.
        num_averaged = count * self._groups.dp.size()
        self._run(rows, count, lambda row, outputs: (objective(row, outputs) * num_averaged, {}), forward_only=False)
        for optimizer in self._distributed_optimizers:
            optimizer.prepare_grads()

    def hidden_states(self, row: Row) -> Tensor:
        return self._forward(self._wrapped, row, lambda hidden_states, **unused: hidden_states)

    def step(self) -> None:
        self.updater.apply()
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        for optimizer in self._distributed_optimizers:
            optimizer._copy_main_params_to_model_params()
        if self._wrapped is not self.model:
            self._wrapped.start_param_sync(force_sync=True)

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for optimizer in self._distributed_optimizers for buffer in optimizer.buffers]

    def _set_training(self, training: bool) -> None:
        """Set train mode, which Megatron needs for recomputation. LoRA dropout has a switch of its own."""
        for name, module in self.model.named_modules():
            if not name.endswith(".lora_dropout"):
                module.training = training

    def _run(self, rows: Iterator[Row], count: int, loss_func: Callable[..., Any], **mode: bool) -> list[Any]:
        """Run Megatron's pipeline schedule, which calls `loss_func(row, outputs)` for each row on the last stage."""

        def forward(rows: Iterator[Row], model: Any) -> tuple[Any, Callable[..., Any]]:
            row = next(rows)
            outputs = Outputs()
            hidden = self._forward(model, row, partial(self._score, row, outputs))
            return hidden, lambda _, **kwargs: loss_func(row, outputs, **kwargs)

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=rows,
            model=self._wrapped,
            num_microbatches=count,
            seq_length=0,  # the stages exchange their shapes
            micro_batch_size=1,
            **mode,
        )

    def _forward(self, model: Any, row: Row, output_processor: Callable[..., Tensor]) -> Tensor:
        rotation = self._rotary(row.tokens.new_empty(0, dtype=self._dtype), row.positions)
        return model(
            row.tokens,
            row.positions,
            None,
            decoder_input=self._embed(row.tokens) if self.model.pre_process else None,
            packed_seq_params=RowParams(mixer=row.mixer, rotation=rotation, routing=row.routing),
            output_processor=output_processor,
        )

    def _embed(self, tokens: Tensor) -> Tensor:
        hidden = self.model.embedding(tokens, None)
        if self._padding is not None:  # transformers gives this token's embedding no gradient
            own = span(tokens.shape[1], self._groups.tp if self.model.config.sequence_parallel else None)
            hidden = torch.where(tokens.T[own.start : own.stop, :, None] == self._padding, hidden.detach(), hidden)
        # With a frozen embedding, Megatron's recomputation would otherwise give the layers no gradient.
        return hidden.requires_grad_() if torch.is_grad_enabled() else hidden

    def _score(self, row: Row, outputs: Outputs, *, hidden_states: Tensor, output_weight: Any, **unused: Any) -> Tensor:
        """Run our head and store its results in `outputs`.

        Return the hidden states, since the schedule needs a tensor.
        """
        join = tensor_parallel.copy_to_tensor_model_parallel_region
        if self.model.config.sequence_parallel:
            join = tensor_parallel.gather_from_sequence_parallel_region
        weight = self.model.output_layer.weight if output_weight is None else output_weight
        outputs |= self._head(row, join(hidden_states, group=self._groups.tp)[:, 0], weight, None)
        return hidden_states

    def _add_optimizer(self, blocks: dict[Tensor, list[Block]]) -> None:
        """Have Megatron's distributed optimizer shard the master weights and their gradients.

        Its own AdamW never steps, and so has no state. `updater` changes the shards, as on any backend.
        """
        ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._wrapped = DistributedDataParallel(self.model.config, ddp, self.model)
        settings = OptimizerConfig(lr=0.0, params_dtype=self._dtype, use_distributed_optimizer=True)
        chained = get_megatron_optimizer(settings, [self._wrapped], {}, use_gloo_process_groups=False)
        self._distributed_optimizers = [each for each in chained.chained_optimizers if not each.is_stub_optimizer]
        for each in self._distributed_optimizers:
            for parameter in each.model_param_gbuf_map:
                master = each._get_main_param_and_optimizer_states(parameter)["param"]
                start = each._get_model_param_range_map(parameter)["param"].start
                cutter = partial(cut_flat, blocks[parameter], tuple(parameter.shape), start)
                self.parts.append(Part(master, cutter, True, self._is_first_copy(parameter, blocks[parameter])))

    def _finalize(self, rows: Iterator[Row], chunks: list[Any], *args: Any, **kwargs: Any) -> None:
        """Finalise the gradients.

        Megatron sums those of tied embeddings, but not those of an adapter's deltas on them.
        """
        next(rows, None)  # the last prefixes run backward when the rows end
        for name, parameter in self.model.named_parameters():
            if name.endswith(".change") and parameter.shared_embedding:
                dist.all_reduce(parameter.main_grad, group=self._groups.embd)
        finalize_model_grads(chunks, *args, **kwargs)

    def _is_first_copy(self, parameter: Tensor, blocks: list[Block]) -> bool:
        """Return whether this rank holds the first copy of a parameter's values, and so saves and exports them."""
        groups = self._groups
        block = blocks[0]
        replicas = groups.expt_dp if ".experts." in block.name else groups.dp_cp
        is_tied_copy = getattr(parameter, "shared_embedding", False) and not self.model.pre_process
        is_first = parameter.requires_grad or replicas.rank() == 0  # the optimizer shards what is trained
        is_replicated = block.is_whole or getattr(parameter, "sum_gradients_across_tp_domain", False)
        return is_first and (groups.tp.rank() == 0 or not is_replicated) and not is_tied_copy
