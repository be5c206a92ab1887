"""Copying the policy's weights into the reference model."""

from nemo_rl.distributed.buckets import plan_buckets
from nemo_rl.distributed.faults import explain_out_of_memory
from nemo_rl.distributed.worker_group import gather
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.weight_sync.broadcast import open_broadcast


class ReferenceSync:
    """Refreshes a frozen reference model, on the policy's workers or on its own, with the policy's current weights."""

    def __init__(self, policy: Policy, reference: Policy, bucket_bytes: int) -> None:
        self._policy = policy
        self._reference = reference
        self._bucket_bytes = bucket_bytes
        self._has_own_workers = reference.workers is not policy.workers
        if self._has_own_workers:
            open_broadcast(policy.workers, reference.workers, reference.role)

    def copy(self) -> None:
        """Copy the weights. Under LoRA, only the adapter is copied."""
        policy = self._policy
        reference = self._reference
        buckets = plan_buckets(policy.begin_export(with_base=not policy.recipe.lora.rank), self._bucket_bytes)
        reference.colocation.claim(reference)
        with explain_out_of_memory("refreshing the reference", "Lower generation.sync_bucket_mib."):
            for bucket in buckets:
                if self._has_own_workers:
                    received = [worker.call("receive", reference.role, bucket) for worker in reference.workers.workers]
                    gather([*policy.send(bucket, reference.role), *received])
                else:
                    policy.workers.call("copy_between_roles", policy.role, reference.role, bucket)
        policy.end_export()
