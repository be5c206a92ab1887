"""GRPO (Shao et al. 2024): sample a group of responses to each prompt, and move towards the better ones.

    A     = (reward - the group's mean) / the group's deviation       advantages/formulas.py: grpo
    ratio = policy(token) / policy before the step(token)
    loss  = -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)        losses/surrogates.py: ppo_clip
            + kl_coeff * KL(policy || reference)                      losses/penalties.py

RLOO, REINFORCE++, GSPO, CISPO and the other methods without a critic run this same loop. They differ in the estimator
(`grpo.advantage.name`) or in the loss (`grpo.loss.name`).
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nemo_rl.runtime.rl.run import RLRun


def grpo(run: "RLRun") -> None:
    """Train the policy with GRPO. The run logs, validates and saves between the steps."""
    for _ in run.steps():
        # The engines sample a group of responses to each of this step's prompts, and the rewards score them.
        batch = run.sample()
        # The reference model scores the same tokens, if the loss has a KL term.
        batch = run.add_logprobs(batch, run.loss)
        # Each response is compared with the others to its prompt.
        batch = run.add_advantages(batch, run.estimator)
        # Each minibatch is one optimizer step. By default the whole batch is one minibatch.
        for minibatch in run.minibatches(batch, run.loss):
            run.log(run.policy.train(minibatch, run.loss))
        # The engines get the new weights, for the next step's samples.
        run.sync_weights()
        # Otherwise they would stay in memory beside the next step's.
        del batch, minibatch
