"""On-policy distillation (Agarwal et al. 2024): the student samples, and a teacher scores each of its tokens.

It is GRPO with the divergence from the teacher as one more term, so it needs no reward. The term is one of these,
as `distill.teacher.estimator` says (see losses/policy_gradient.py):

    k1:    each token's advantage -= coeff * (log student(token) - log teacher(token))
    full:  each token's loss += coeff * divergence(student, teacher), over the vocabulary or its likeliest tokens

The divergences are in models/policy/divergence.py. Distillation on a fixed data set is `DistillationLoss` in sft.py.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nemo_rl.runtime.rl.run import RLRun


def distill(run: "RLRun") -> None:
    """Train the student towards the teacher. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        batch = run.sample()
        # The teacher scores the student's tokens.
        batch = run.add_logprobs(batch, run.loss)
        # Without a reward these are all 0, and only the teacher's term is left.
        batch = run.add_advantages(batch, run.estimator)
        for minibatch in run.minibatches(batch, run.loss):
            run.log(run.policy.train(minibatch, run.loss))
        run.sync_weights()
        # Otherwise they would stay in memory beside the next step's.
        del batch, minibatch
