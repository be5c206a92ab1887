"""Weights from a policy to the engines. The only code that knows both."""

from nemo_rl.models.generation.generation import Generation
from nemo_rl.models.policy.policy import Policy

BUCKET_BYTES = 256 << 20  # a bucket ends with the tensor that takes it past this


def sync_weights(policy: Policy, generation: Generation, version: int) -> None:
    generation.load_weights(policy.export_weights(BUCKET_BYTES), version)
