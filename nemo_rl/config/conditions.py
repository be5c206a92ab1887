"""Conditions under which options of several sections have no effect. Each section's file has those of its own."""

from nemo_rl.config.marks import OnlyIn, UnusedIf

SUPERVISED_ALGORITHMS = ("sft", "dpo", "kto", "rm")
RL_ALGORITHMS = ("grpo", "ppo", "distill")

SAMPLING_ONLY = OnlyIn((*RL_ALGORITHMS, "eval"), "the algorithm samples no responses")
TRAINING_ONLY = OnlyIn((*SUPERVISED_ALGORITHMS, *RL_ALGORITHMS), "the command trains nothing")

WITHOUT_RAY = UnusedIf("the only worker runs in this process, without Ray", lambda run: run.facts.in_process)
TEXT_MODEL = UnusedIf("the model reads only text", lambda run: run.facts.is_vision_model is False)
NO_VALIDATION = UnusedIf(
    "there is no validation data (data.val_dataset_name or data.val_fraction)",
    lambda run: not run.config.data.has_validation,
)
NO_REWARD_MODEL = UnusedIf("no reward is a model", lambda run: not run.config.env.reward_model)
NO_TEACHER = UnusedIf("the run has no teacher", lambda run: not run.config.teacher)
NO_REFERENCE = UnusedIf("the run holds no separate reference model", lambda run: not run.facts.holds_a_reference)
