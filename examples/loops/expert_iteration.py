"""Expert iteration (Anthony et al. 2017): sample responses, and fine-tune on the best one to each prompt.

It takes the arguments of `nemo-rl grpo`, and needs none. The keys of GRPO's loss and estimator play no part here.
"""

import sys
from pathlib import Path

import nemo_rl


def expert_iteration(run: nemo_rl.RLRun) -> None:
    loss = nemo_rl.NegativeLogLikelihood()
    for _ in run.steps():
        batch = run.sample()
        rewards = batch.scalars["reward"].tolist()

        # An episode of several turns may have several samples, which all carry its reward.
        best = [max(group, key=rewards.__getitem__) for group in batch.groups()]
        accepted = {sample for sample in best if rewards[sample] > 0}
        samples = [sample for episode in batch.episodes() if episode[0] in accepted for sample in episode]

        if samples:
            for minibatch in run.minibatches(batch.select(samples), loss):
                run.log(run.policy.train(minibatch, loss))
        run.sync_weights()

        # `run.state` is saved with each checkpoint, so the count goes on after a resume.
        run.state["accepted"] = run.state.get("accepted", 0) + len(accepted)
        run.log({"accepted": len(accepted), "accepted_so_far": run.state["accepted"]})


if __name__ == "__main__":
    default = Path(__file__).parent.parent / "configs" / "grpo_math.yaml"
    arguments = ["grpo", "--config", str(default), *sys.argv[1:]]  # a later --config wins
    sys.exit(nemo_rl.main(arguments, loop=expert_iteration))
