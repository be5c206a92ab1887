"""Online DPO (Guo et al. 2024): sample responses, and prefer each prompt's best one to its worst.

It takes the arguments of `nemo-rl grpo`, and needs none. The keys of GRPO's loss and estimator play no part here.
"""

import sys
from pathlib import Path

import nemo_rl


def online_dpo(run: nemo_rl.RLRun) -> None:
    loss = nemo_rl.DPOLoss(beta=0.1)
    for _ in run.steps():
        batch = run.sample()
        rewards = batch.scalars["reward"].tolist()

        pairs = []
        for group in batch.groups():
            chosen = max(group, key=rewards.__getitem__)
            rejected = min(group, key=rewards.__getitem__)
            if rewards[chosen] > rewards[rejected]:  # a tie says nothing
                pairs.append((chosen, rejected))
        run.log({"pairs": len(pairs)})

        if pairs:
            # The reference is the model that the run began with.
            preferences = run.add_logprobs(nemo_rl.batch_of_pairs(batch, pairs), loss)
            for minibatch in run.minibatches(preferences, loss):
                run.log(run.policy.train(minibatch, loss))
        run.sync_weights()


if __name__ == "__main__":
    default = Path(__file__).parent.parent / "configs" / "grpo_math.yaml"
    sys.exit(nemo_rl.main(["grpo", "--config", str(default), *sys.argv[1:]], loop=online_dpo))  # a later --config wins
