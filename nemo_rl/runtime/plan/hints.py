"""The writer of a teacher's hints, and the check that every row's hint can be written and fits the teacher."""

from dataclasses import replace

from nemo_rl.config.run import RunConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.encoding import TokenSequence
from nemo_rl.data.hints import HintWriter
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Example, Task
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.runtime.plan.run_plan import RunPlan, is_multi_turn


def plan_hints(config: RunConfig, model: ModelPlan) -> HintWriter | None:
    """Return what writes the teacher's hints, if it has any."""
    if not (config.teacher and config.teacher.hint):
        return None
    last_turn_only = config.algorithm == "sft" and config.sft.train_on == "last"
    key = f"{config.algorithm}.teacher.hint"
    model.template.hold_the_date()  # a hint is written later than its sample, and must begin as that does
    return HintWriter(config.teacher.hint, key, model.template, last_turn_only=last_turn_only)


def check_hints_of_examples(
    hints: HintWriter, plan: RunPlan, records: DiskList[Example], sequences: DiskList[list[TokenSequence]]
) -> RunPlan:
    """Refuse demonstrations whose hints cannot be written or do not fit. Return the plan with room for the hints."""
    longest = (max(len(sequence.tokens) for sequence in row) for row in sequences)
    added = hints.check(records, longest, _teacher_context(plan), "Shorten the hint, or lower policy.max_seq_len.")
    hints.check_later_turns(records, sequences)
    return _with_room_for(added, plan)


def check_hints_of_tasks(hints: HintWriter, plan: RunPlan, tasks: DiskList[Task], renderer: PromptRenderer) -> RunPlan:
    """Refuse prompts whose hints cannot be written or do not fit. Return the plan with room for the hints."""
    config = plan.config
    room = plan.max_seq_len
    if config.generation.max_new_tokens and not is_multi_turn(config):
        room = max(config.generation.max_new_tokens, config.rl.val_generation.max_new_tokens or 0)
    longest = (min(plan.max_seq_len, length + room) for length in renderer.lengths(tasks))
    advice = "Shorten the hint, or lower generation.max_new_tokens or policy.max_seq_len."
    return _with_room_for(hints.check(tasks, longest, _teacher_context(plan), advice), plan)


def _with_room_for(hint_tokens: int, plan: RunPlan) -> RunPlan:
    return replace(plan, known_hint_tokens=max(hint_tokens, plan.known_hint_tokens or 0))


def _teacher_context(plan: RunPlan) -> int | None:
    return getattr(plan.role("teacher").spec.recipe.config().get_text_config(), "max_position_embeddings", None)
