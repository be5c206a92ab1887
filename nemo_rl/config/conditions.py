"""Conditions under which options of several sections have no effect. Each section's file has those of its own."""

from nemo_rl.config.marks import OnlyIn, UnusedIf

SUPERVISED_ALGORITHMS = ("sft", "dpo", "kto", "rm")
RL_ALGORITHMS = ("grpo", "ppo", "distill")

_SAMPLING_ALGORITHMS = (*RL_ALGORITHMS, "eval")
_NO_SAMPLING = "the algorithm samples no responses"

SAMPLING_ONLY = OnlyIn(_SAMPLING_ALGORITHMS, _NO_SAMPLING, lambda parts: parts.responses or parts.lm_eval)
NOT_SUPERVISED = OnlyIn(_SAMPLING_ALGORITHMS, _NO_SAMPLING)
TRAINING_ONLY = OnlyIn((*SUPERVISED_ALGORITHMS, *RL_ALGORITHMS), "the command trains nothing")

ONLY_GENERATES = UnusedIf("the command is `generate`", lambda run: run.config.only_generates)
NO_ROWS = UnusedIf(
    "only lm-eval's tasks are evaluated", lambda run: run.config.algorithm == "eval" and not run.config.eval_parts.rows
)
NO_PROMPTS = UnusedIf(
    "only a loss or lm-eval's tasks are evaluated",
    lambda run: run.config.algorithm == "eval" and not run.config.eval_parts.responses,
)

WITHOUT_RAY = UnusedIf("the only worker runs in this process, without Ray", lambda run: run.facts.in_process)
TEXT_MODEL = UnusedIf("the model reads only text", lambda run: run.facts.is_vision_model is False)
NO_VALIDATION = UnusedIf(
    "there is no validation data (data.val_dataset_name or data.val_fraction)",
    lambda run: not run.config.data.has_validation,
)
NO_REWARD_MODEL = UnusedIf("no reward is a model", lambda run: not run.config.env.reward_model)
NO_TEACHER = UnusedIf("the run has no teacher", lambda run: not run.config.teacher)
NO_REFERENCE = UnusedIf("the run holds no separate reference model", lambda run: not run.facts.holds_a_reference)
