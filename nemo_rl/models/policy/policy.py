"""A model as an algorithm sees it, wherever its shards are."""

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from nemo_rl.batch import NUM_KEPT, ROUTES, Batch
from nemo_rl.checkpoint.files import Checksums
from nemo_rl.checkpoint.verification import verify_models
from nemo_rl.data.media import payloads
from nemo_rl.distributed.allocation import LARGEST_KEPT, return_freed_memory
from nemo_rl.distributed.buckets import Bucket, Entry
from nemo_rl.distributed.colocation import Colocation
from nemo_rl.distributed.faults import explain_out_of_memory
from nemo_rl.distributed.worker_group import WorkerGroup
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.frozen_adapter import save_ranks
from nemo_rl.models.policy.advice import MemoryAdvice
from nemo_rl.models.policy.divergence import REVERSE_KL, Divergence
from nemo_rl.models.policy.hinted import with_hints_applied
from nemo_rl.models.policy.interface import (
    NOT_APPLIED,
    Loss,
    ModelSpec,
    Output,
    Outputs,
    Update,
    checked_terms,
    checked_weights,
)
from nemo_rl.models.policy.passes import MicroBatch, Span
from nemo_rl.models.policy.planner import Budget, plan
from nemo_rl.models.policy.router_bias import ExpertLoads
from nemo_rl.models.tokenizer import no_row_error
from nemo_rl.models.weights import download_model, frozen_ranks

log = logging.getLogger("nemo_rl")

MAX_BAD_UPDATES = 3  # in a row


def weigh(batch: Batch, loss: Loss) -> tuple[Tensor, list[int]]:
    """Return the column of loss weights for one update, and the samples that have to run."""
    weights = batch.from_trained(checked_weights(loss, batch.trained_only()).float())
    has_weight = batch.with_columns(weight=weights).has_nonzero("weight")
    # With nothing to learn from, one sample still runs: AdamW steps on its zero gradient, and the metrics go on.
    return weights, has_weight.nonzero()[:, 0].tolist() or [0]


def _check_update(batch: Batch, loss: Loss) -> None:
    """Refuse arguments that a user's loop may give `Policy.train` by mistake."""
    if not len(batch):
        raise UserError("Policy.train: the batch is empty.")
    if not callable(getattr(loss, "terms", None)):
        raise UserError(f"Policy.train: `loss` must be a nemo_rl.Loss, not a {type(loss).__name__}.")
    if isinstance(loss, type):
        raise UserError(f"Policy.train: `loss` must be an instance, such as {loss.__name__}(), not the class.")
    for name in ("weight", "share"):
        if name in batch.columns:
            raise UserError(f"Policy.train sets the column `{name}` itself. Give yours another name.")


def _for_a_worker(batch: Batch) -> Batch:
    """Return a micro-batch with its columns joined, and with the media that its tokens stand for."""
    tokens = batch["tokens"].numpy()
    media = payloads(np.unique(tokens[tokens < 0]).tolist())
    return replace(batch, columns=dict(batch.columns), media=media, hints=None)


class Policy:
    """A model on its workers, in any backend and layout. The critic, the reference and the teacher are such too.

    Its methods take a whole batch, split it over the workers and into micro-batches, and put the results together.
    """

    def __init__(
        self, workers: WorkerGroup, role: str, spec: ModelSpec, budget: Budget, colocation: Colocation
    ) -> None:
        self.workers = workers
        self.role = role
        self.spec = spec
        self.recipe = spec.recipe
        self.precision = spec.precision
        self._budget = budget
        self.colocation = colocation
        self._packed = spec.recipe.packs()
        self._keeps_prefixes = spec.keeps_prefixes and self._packed
        self._vocab_size = spec.recipe.config().get_text_config().vocab_size
        self._sizes = spec.layout.sizes
        self._replicas = len(workers) // self._sizes.per_replica
        self._bad_updates = 0
        self._lender: Policy | None = None  # the model whose weights this one runs, with their adapter off
        self._compared: dict[Output, tuple[Policy, Divergence]] = {}
        self.learning_rate = 0.0  # a run sets it from its schedule before each step
        self.used_learning_rates: list[float] = []  # of each update. A run empties it before each step
        self.flops = 0.0  # of all updates so far
        self.training_seconds = 0.0
        self.updates = 0  # that may have changed the weights
        verify_models(workers)
        self._frozen_ranks = frozen_ranks(spec.recipe)
        download_model(spec.recipe.name, spec.recipe.key)  # once, for all the workers that share this cache
        colocation.claim(self)  # so that roles which offload never have to fit together
        self._advice = MemoryAdvice.of(role, budget)
        with explain_out_of_memory(f"loading the {role}", self._advice.loading):
            workers.call("create", role, spec)

    def without_adapter(self, role: str, *, reads_hints: bool = False) -> "Policy":
        """Return the initial model of a LoRA run as a frozen model in another role. It loads no weights of its own."""
        initial = copy(self)
        initial.role = role
        initial.spec = replace(self.spec, reads_hints=reads_hints)
        initial._lender = self
        return initial

    def compare(self, output: Output, other: "Policy", divergence: Divergence = REVERSE_KL) -> None:
        """Define an output as an exact divergence from a model in the same layout on the same workers.

        If that model is this one, its adapter is off.
        """
        self._compared[output] = other, divergence

    def forward(
        self,
        batch: Batch,
        *needs: Output,
        only: Sequence[int] | None = None,
        adapted: bool = True,
        whole_groups: bool = False,
    ) -> Outputs:
        """Run the model without gradients, and return the named outputs as columns, which are 0 at untrained tokens.

        Args:
            batch: The samples.
            needs: `logprobs`, `entropy` or `is_greedy`, or of a model with a scalar head `values` or `scores`.
            only: The samples to run, if not all. The others' outputs are 0.
            adapted: False turns a LoRA adapter off.
            whole_groups: Keep each group in one micro-batch, as a pair loss does in training.

        Example:
            logprobs = run.policy.forward(batch, "logprobs")["logprobs"]
        """
        if not needs or not set(needs) <= set(get_args(Output)):
            raise UserError(f"Policy.forward: name its outputs, of {', '.join(get_args(Output))}. It got {needs}.")
        adapted = adapted and self._lender is None
        read = self._as_read(self._with_own_choices(batch, adapted))
        shares = self._plan(read, only, whole_groups, needs)
        what = f"computing the {self.role}'s {' and '.join(needs)}"
        with self._turn(read, shares, needs), explain_out_of_memory(what, self._advice.inference):
            results = self._run("forward", read, shares, frozenset(needs), adapted)
        order = [index for share in shares for micro in share for index in micro.scored]
        flat = {name: torch.cat([outputs[name] for share in results for outputs in share]) for name in needs}
        del results
        if sum(values.nbytes for values in flat.values()) > LARGEST_KEPT:
            return_freed_memory()
        return {name: batch.from_trained(flat[name], order) for name in needs}

    def train(self, batch: Batch, loss: Loss, learning_rate: float | None = None) -> dict[str, float]:
        """Take one optimizer step on the whole batch, and return the loss, the means of its terms and `grad_norm`.

        Args:
            batch: The samples of this update.
            loss: What to minimise, such as `run.loss`.
            learning_rate: By default, that of the run's schedule at this step.

        Example:
            run.log(run.policy.train(batch, run.loss))
        """
        _check_update(batch, loss)
        if learning_rate is None:
            learning_rate = self.learning_rate
        batch = self._prepared(batch, loss)
        weights, samples = weigh(batch, loss)
        # Each token's share in the logged means. With no weights, the one sample that runs has it all.
        share = weights if weights.any() else batch["trained"] & batch.spread(torch.arange(len(batch)) == samples[0])
        total = float(share.numpy().sum(dtype="float64")) or 1
        batch = self._with_own_choices(batch).with_columns(weight=weights, share=share)
        shares = self._plan(batch, samples, loss.whole_groups, loss.needs)
        with (
            self._turn(batch, shares, loss.needs),
            explain_out_of_memory(f"training the {self.role}", self._advice.training),
        ):
            start = time.perf_counter()
            skipped_loads = self._skipped_loads(batch, samples, loss)
            self.updates += 1
            try:
                updates: list[Update] = self._run("train", batch, shares, loss, learning_rate, skipped_loads)
            except BaseException as error:
                # A user's loss fails before the optimizer's step. Of several ranks, the others may be waiting for it.
                is_unapplied = isinstance(error, UserError) or NOT_APPLIED in getattr(error, "__notes__", ())
                if is_unapplied and len(self.workers) == 1:
                    self.updates -= 1
                raise
        self.used_learning_rates.append(float(learning_rate))
        self.flops += sum(update.flops for update in updates)
        self.training_seconds += time.perf_counter() - start

        applied = self._count(updates[0].grad_norm)
        means = {name: sum(update.sums[name] for update in updates) / total for name in updates[0].sums}
        if updates[0].rerouted is not None:
            means["rerouted"] = updates[0].rerouted
        elif ROUTES in batch.columns and self.updates == 1:
            log.warning("The trainer cannot replay the sampler's choices of experts in this model's routers.")
        if updates[0].expert_imbalance is not None:
            means["expert_imbalance"] = updates[0].expert_imbalance
        return means | {
            "loss": sum(update.loss for update in updates),
            "grad_norm": updates[0].grad_norm,
            "skipped_samples": len(batch) - len(samples),
            "skipped_updates": int(not applied),
        }

    def evaluate(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """Return the loss and the means of its terms as `train` would, without changing the model."""
        batch = self._prepared(batch, loss)
        outputs = self.forward(batch, *loss.needs, whole_groups=loss.whole_groups)
        trained = batch.trained_only()
        terms = checked_terms(loss, trained, {name: output[batch["trained"]] for name, output in outputs.items()})
        weights = checked_weights(loss, trained).double()
        return {
            name: float((term * weights).sum() / (1 if name == "loss" else weights.sum()))
            for name, term in terms.items()
        }

    def begin_export(self, with_base: bool = True) -> list[Entry]:
        """List the tensors to send: the adapters' and then, `with_base`, the model's own.

        Another role may claim the devices now.
        """
        return self.workers.call("run", self.role, "begin_export", with_base)[0]

    def send(self, bucket: Bucket, to: str = "generation") -> list[Future[Any]]:
        """Send a bucket of weights, and return each rank's ticket. Some channels give it only on receipt."""
        return [worker.call("send", self.role, bucket, to) for worker in self.workers.workers]

    def lend(self, entries: list[Entry]) -> dict[str, Tensor]:
        """Return the own tensors of the one worker in this process. They change as it trains."""
        return self.workers.call("run", self.role, "lend", entries)[0]

    def end_export(self) -> None:
        self.workers.call("end_export", self.role)

    def save(self, folder: Path, *, optimizer: bool = True, background: bool = False) -> None:
        self.colocation.claim(self)  # what is offloaded comes back for this
        with explain_out_of_memory(f"saving the {self.role}", self._advice.saving):
            self.workers.call("run", self.role, "save", folder.absolute(), optimizer, background)
        folder.mkdir(exist_ok=True)
        self.recipe.save(folder)
        if self._frozen_ranks and not self.recipe.lora.rank:
            save_ranks(self._frozen_ranks, folder)

    def saved(self) -> Checksums | None:
        """Return the files of the last save, or None until every rank has written its own. Any thread may ask."""
        ranks = self.workers.call("run", self.role, "saved")
        return None if None in ranks else {path: checksum for own in ranks for path, checksum in own.items()}

    def load(self, folder: Path, *, optimizer: bool = True, strict: bool = True) -> None:
        self.colocation.claim(self)
        with explain_out_of_memory(f"loading the {self.role}", self._advice.loading):
            missing = self.workers.call("run", self.role, "load", folder.absolute(), optimizer, strict)[0]
        if missing:
            names = ", ".join(missing[:5])
            if len(missing) > 5:
                names += ", ..."
            log.warning("%d tensors are not in %s, and keep their initial values: %s", len(missing), folder, names)

    def release(self) -> None:
        self.workers.call("run", self.role, "release")

    @property
    def _loaded(self) -> "Policy":
        """The model that holds this one's weights on the workers."""
        return self._lender or self

    def _prepared(self, batch: Batch, loss: Loss) -> Batch:
        """Return an update's batch as the loss wants it."""
        prepared = loss.prepare(batch if loss.replays_cut_offs else batch.without(NUM_KEPT), self)
        if not (isinstance(prepared, Batch) and len(prepared)):
            raise UserError(f"{type(loss).__name__}.prepare must return a batch with at least one sample.")
        return prepared

    def _skipped_loads(self, batch: Batch, running: list[int], loss: Loss) -> ExpertLoads | None:
        """Count the experts' loads from an update's samples without weight, which the routers' biases also follow."""
        if not self.spec.router_bias_update_rate or len(running) == len(batch):
            return None
        skipped = batch.select(sorted(set(range(len(batch))) - set(running)))
        skipped = skipped.with_columns(trained=torch.zeros_like(skipped["trained"]))  # so that no logits are computed
        needs = loss.needs - self._compared.keys()
        return self._run("count_expert_loads", skipped, self._plan(skipped, None, False), needs)[0]

    def _with_own_choices(self, batch: Batch, adapted: bool = True) -> Batch:
        """Drop those of the sampler's choices that do not hold for this model.

        Only the policy sampled, so only it follows the routes. The reference also scores within the kept tokens, so
        that it equals the policy until that has been trained. A teacher judges by its whole distribution.
        """
        if not (self.role == "policy" and adapted):
            batch = batch.without(ROUTES)
        if self.role not in ("policy", "reference"):
            batch = batch.without(NUM_KEPT)
        return batch

    def _as_read(self, batch: Batch) -> Batch:
        return with_hints_applied(batch) if self.spec.reads_hints else batch

    def _compared_for(self, needs: Collection[Output]) -> dict[Output, tuple["Policy", Divergence]]:
        """Return the other model and the divergence of each exact comparison among these outputs."""
        for output in ("kl", "teacher_kl"):
            if output in needs and output not in self._compared:
                raise UserError(f"The output `{output}` compares with a model that this run's config does not have.")
        return {output: compared for output, compared in self._compared.items() if output in needs}

    @contextmanager
    def _turn(self, batch: Batch, shares: list[list[MicroBatch]], needs: Collection[Output]) -> Iterator[None]:
        """Claim the devices, after the models that this one is compared with have run the same micro-batches."""
        others = self._compared_for(needs)
        for output, (other, divergence) in others.items():
            other.colocation.claim(other._loaded)
            with explain_out_of_memory(f"computing the {other.role}'s distributions", other._advice.inference):
                adapted = other._loaded is not self
                other._run("record_reference_states", other._as_read(batch), shares, output, divergence, adapted)
        self.colocation.claim(self._loaded)
        yield
        if others:
            self.workers.call("drop_reference_states")

    def _plan(
        self, batch: Batch, only: Sequence[int] | None, whole_groups: bool, needs: Collection[Output] = ()
    ) -> list[list[MicroBatch]]:
        for row in batch.rows("tokens"):
            tokens = row.numpy()
            if tokens.max(initial=0) >= self._vocab_size:
                rowless = int(tokens[tokens >= self._vocab_size][0])
                raise no_row_error(rowless, self.recipe.tokenizer(), self.recipe.key)
        # A model that this one is compared with runs the same micro-batches, and a hint would move its prefixes' ends.
        others = [other for other, _ in self._compared_for(needs).values()]
        others_keep_prefixes = all(other._keeps_prefixes and not other.spec.reads_hints for other in others)
        # Its hints count towards the budget, since they may be many times as long as the samples.
        is_hinted = any(other.spec.reads_hints for other in others)
        return plan(
            with_hints_applied(batch) if is_hinted else batch,
            self._replicas,
            self._budget,
            only=only,
            packed=self._packed,
            whole_groups=whole_groups,
            keeps_prefixes=self._keeps_prefixes and others_keep_prefixes,
        )

    def _run(self, method: str, batch: Batch, shares: list[list[MicroBatch]], *args: Any) -> list[Any]:
        """Call the workers, and return each replica's result. Ranks go by stage, replica, context and tensor."""
        width = self._sizes.tensor * self._sizes.context

        @lru_cache(maxsize=1)  # so that the driver never holds a second copy of the whole batch
        def micro_batches(replica: int) -> list[tuple[Batch, Span]]:
            return [(_for_a_worker(batch.select(micro.samples)), micro.span) for micro in shares[replica]]

        results = self.workers.map(
            "run", lambda rank: (self._loaded.role, method, micro_batches(rank // width % self._replicas), *args)
        )
        return results[-width * self._replicas :: width]

    def _count(self, grad_norm: float) -> bool:
        """Return whether the update was applied. Gradients that stay non-finite stop the run."""
        self._bad_updates = 0 if math.isfinite(grad_norm) else self._bad_updates + 1
        if self._bad_updates >= MAX_BAD_UPDATES:
            raise RunError(
                f"the gradient was not finite in {MAX_BAD_UPDATES} updates in a row, none of which was applied. "
                "Try a lower learning rate or policy.precision=fp32."
            )
        if self._bad_updates:
            log.warning("The gradient is not finite, so this update is left out.")
        return not self._bad_updates
