"""GRPO as a loop of your own, to copy and change. As it stands, it gives the same weights as `nemo-rl grpo`.

It takes the arguments of `nemo-rl grpo`, and needs none.
"""

import sys
from pathlib import Path

import nemo_rl


def grpo(run: nemo_rl.RLRun) -> None:
    for _ in run.steps():  # the run logs, validates and saves between the steps
        # Sample a group of responses to each prompt, and score them.
        batch = run.sample()
        # Add the reference's log-probs, if the loss has a KL term.
        batch = run.add_logprobs(batch, run.loss)
        # Compare each response with the others to its prompt.
        batch = run.add_advantages(batch, run.estimator)
        # Take an optimizer step on each minibatch.
        for minibatch in run.minibatches(batch, run.loss):
            run.log(run.policy.train(minibatch, run.loss))
        # Give the engines the new weights.
        run.sync_weights()


if __name__ == "__main__":
    default = Path(__file__).parent.parent / "configs" / "grpo_math.yaml"
    sys.exit(nemo_rl.main(["grpo", "--config", str(default), *sys.argv[1:]], loop=grpo))  # a later --config wins
