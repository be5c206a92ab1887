import pytest

from nemo_rl import UserError
from nemo_rl.config.data import DataConfig
from nemo_rl.data.disk_list import DiskList
from nemo_rl.data.order import RowOrder
from nemo_rl.data.prompts import PromptRenderer
from nemo_rl.data.task import Task
from nemo_rl.data.template import Template
from tests.support.models import BOS, tiny_tokenizer


def user(text):
    return [{"role": "user", "content": text}]


def renderer(limit=100, overlong="drop"):
    return PromptRenderer(Template(tiny_tokenizer()), limit, DataConfig(overlong_prompts=overlong))


def test_there_is_one_bos_although_tokenizer_and_template_both_add_one():
    assert tiny_tokenizer().encode("<bos>hi").count(BOS) == 2
    assert renderer().prompt(user("hi")).count(BOS) == 1


@pytest.mark.parametrize(("side", "kept"), [("left", "456789"), ("right", "<user>01234"), ("middle", "<user>01789")])
def test_truncation_keeps_the_bos_and_the_assistant_s_cue(side, kept):
    cutting = renderer(9, side)
    assert cutting.template.decode(cutting.prompt(user("0123456789"))) == f"<bos>{kept}<eos><assistant>"


def test_overlong_prompts_are_dropped_and_counted_or_refused(caplog):
    tasks = DiskList([Task(user("hi")), Task(user("x" * 20), location="rows.jsonl, line 2")])
    assert list(renderer(10).within_limit(tasks, "data.dataset_name")) == [tasks[0]]
    assert "Dropped 1 of 2 rows whose prompt is longer than 10 tokens" in caplog.text
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: the prompt has 24 tokens"):
        renderer(10, "error").within_limit(tasks, "data.dataset_name")
    with pytest.raises(UserError, match=r"no row is left\. Dropped 2 of 2 rows whose prompt is longer than"):
        renderer(5).within_limit(tasks, "data.dataset_name")
    with pytest.raises(UserError, match="no room"):
        renderer(3, "left").within_limit(tasks, "data.dataset_name")


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_order_resumed_at_any_step_is_the_unbroken_one(drop_last):
    def fresh():
        return RowOrder(7, 3, seed=1, shuffle=True, drop_last=drop_last)

    unbroken, state, steps = fresh(), fresh().state_dict(), []
    for _ in range(2 * unbroken.steps_per_epoch):
        resumed = fresh()
        resumed.load_state_dict(state)
        steps.append(resumed.next_step())
        assert steps[-1] == unbroken.next_step()
        state = resumed.state_dict()
    rows = [row for step in steps for row in step]
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    assert first != second
    assert len(first) == len(set(first)) == len(set(second)) == (6 if drop_last else 7)
