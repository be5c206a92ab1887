"""Weight sync: sending the policy's weights to the engines. This is the only package that knows both."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from nemo_rl.config.parallel import DTensorConfig
from nemo_rl.config.section import is_custom
from nemo_rl.distributed.allocation import LARGEST_KEPT
from nemo_rl.distributed.buckets import Bucket, plan_buckets
from nemo_rl.distributed.channels import CudaIpc, Direct
from nemo_rl.distributed.faults import Retries, explain_out_of_memory
from nemo_rl.distributed.worker_group import gather
from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.generation.interface import EngineLost, EngineSpec
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.broadcast import open_broadcast


def can_lend(policy: ModelSpec, engine: EngineSpec) -> bool:
    """Return whether an engine in the trainer's process can sample from the trainer's own weights.

    The trainer must hold them whole, as transformers does, and keep them on its device.
    """
    layout = policy.layout
    is_whole = isinstance(layout, DTensorConfig) and not layout.cpu_offload and policy.backend is None
    is_builtin = engine.backend == "builtin" and not (engine.custom or is_custom(engine.options.backend))
    return is_whole and is_builtin and not policy.offload.parameters


class WeightSync:
    """Sends the policy's weights to the engines, one bucket at a time.

    Each of the policy's ranks gathers the bucket's full tensors, so neither side needs to know the other's layout.
    The built-in engine in the trainer's process gets no copies, but the trainer's own tensors.
    """

    def __init__(self, policy: Policy, generation: Generation, bucket_bytes: int, max_restarts: int = 0) -> None:
        self._policy = policy
        self._generation = generation
        self._bucket_bytes = bucket_bytes
        self._retries = Retries(max_restarts)
        self._connect()

    def publish(self, version: int) -> None:
        """Give the engines the policy's current weights as `version`, and replace them first if they have failed.

        A failure in the middle of a bucket leaves the trainers waiting in a broadcast, so the caller must handle that
        one.
        """
        while True:
            try:
                with explain_out_of_memory("sending weights to the engines", self._advice):
                    return self._send(version)
            except EngineLost as error:
                if not self._generation.workers.restart:
                    raise
                self._retries.count_fault(error, version, "Replacing the engines")
            self._generation.replace()
            self._connect()

    @property
    def _advice(self) -> str:
        return f"Lower generation.sync_bucket_mib. {self._generation.spec.memory_advice}"

    def _connect(self) -> None:
        """Open the channels: one for each trainer and engine that share a device, or else one broadcast."""
        policy = self._policy
        generation = self._generation
        trainers = policy.workers
        engines = generation.workers
        slot = trainers.slots[0]
        self._shares_device = not slot.remote or (
            slot.device.type == "cuda" and policy.colocation is generation.colocation
        )
        self._lends = not slot.remote and can_lend(policy.spec, generation.spec)
        # In one process, more buckets cost nothing, and malloc reuses the memory of small ones.
        if not slot.remote and slot.device.type == "cpu":
            self._bucket_bytes = min(self._bucket_bytes, LARGEST_KEPT // 2)
        if self._shares_device:
            for workers in (trainers, engines):
                workers.call("open_channel", CudaIpc if slot.remote else Direct)
        else:
            open_broadcast(trainers, engines)

    def _send(self, version: int) -> None:
        entries = self._policy.begin_export(self._generation.needs_base)
        with self._generation.updating(version):
            if self._lends:
                self._generation.workers.call("borrow", self._policy.lend(entries))
            else:
                for bucket in plan_buckets(entries, self._bucket_bytes):
                    self._send_bucket(bucket)
            self._policy.end_export()  # before the engines take the memory for their caches

    def _send_bucket(self, bucket: Bucket) -> None:
        engines = self._generation.workers.workers
        sent: list[Future[Any]] = self._policy.send(bucket)
        tickets: Sequence[Any] = gather(sent) if self._shares_device else [None] * len(engines)
        loading = [engine.call("load", bucket, ticket) for engine, ticket in zip(engines, tickets, strict=True)]
        gather([*sent, *loading])
