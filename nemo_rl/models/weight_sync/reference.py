"""Weights from the policy to a frozen model of the same kind."""

from nemo_rl.distributed.buckets import plan_buckets
from nemo_rl.distributed.faults import needing_memory
from nemo_rl.distributed.worker_group import gather
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.broadcast import open_broadcast


class ReferenceSync:
    def __init__(self, policy: Policy, reference: Policy, bucket_bytes: int) -> None:
        self._policy, self._reference, self._bucket_bytes = policy, reference, bucket_bytes
        self._is_apart = reference.workers is not policy.workers
        if self._is_apart:
            open_broadcast(policy.workers, reference.workers, reference.role)

    def copy(self) -> None:
        policy, reference = self._policy, self._reference
        buckets = plan_buckets(policy.begin_export(with_base=not policy.recipe.lora.rank), self._bucket_bytes)
        reference.colocation.claim(reference)
        with needing_memory("refreshing the reference", "Lower generation.sync_bucket_mib."):
            for bucket in buckets:
                if self._is_apart:
                    received = [worker.call("receive", reference.role, bucket) for worker in reference.workers.workers]
                    gather([*policy.send(bucket, reference.role), *received])
                else:
                    policy.workers.call("hand_over", policy.role, reference.role, bucket)
        policy.end_export()
