"""lm-eval's tasks through our policy and engines, against lm-eval's own transformers backend."""

import json
import os
import shutil
import socket
from unittest.mock import patch

import pytest
import torch
import yaml

from nemo_rl import UserError, compare, evaluate, load_config
from nemo_rl.cpu_kernels import vllm_settings
from tests.support.models import load_plain, tiny_tokenizer
from tests.support.runs import read_rows, write_rows

pytestmark = pytest.mark.lm_eval

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "gold",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm")],
    },
    "complete": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{next}}",
        "target_delimiter": "",
        "metric_list": [{"metric": name} for name in ("perplexity", "acc")],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{(question + ' ') * 4 * (gold + 1)}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": name} for name in ("word_perplexity", "byte_perplexity", "bits_per_byte")],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{start}}",
        "generation_kwargs": {"until": ["k", "44"], "max_gen_toks": 6},
        "filter_list": [
            {"name": "first", "filter": [{"function": "regex", "regex_pattern": "(.)"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


@pytest.fixture(autouse=True)
def contacted(monkeypatch, tmp_path):
    """The hosts whose names were looked up, none of which is reached."""
    import datasets

    hosts = []

    def refuse(host, *_, **__):
        hosts.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)  # as if it had been imported first
    return hosts


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(tie_word_embeddings=False, initializer_range=0.2)  # or it would only repeat its last token


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, model):
    """A folder with a task of each kind. In every other document, `next` or `start` is what the model would write."""
    folder = tmp_path_factory.mktemp("tasks")
    tokenizer, plain = tiny_tokenizer(), load_plain(model)
    docs = []
    for number in range(8):
        question = f"is {7**number} a {'long ' * number**2}one?"  # the last ones are longer than the context
        likeliest = plain(torch.tensor([tokenizer.encode(question)[-128:]])).logits[0, -1].argmax()
        following = "no" if number % 2 else tokenizer.decode(likeliest)
        prompt = tokenizer.encode(question)[-122:]
        written = plain.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
        start = tokenizer.decode(written, skip_special_tokens=True)[:1] if number % 2 else "no"
        doc = {"question": question, "choices": ["yes", "not", "ab b"], "gold": number % 3}
        docs.append(doc | {"next": following, "start": start})
    files = {"data_files": {"test": str(write_rows(folder / "docs.jsonl", docs))}}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "{{question}}"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    group = {"group": "both", "task": ["choose", "complete"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture
def ours(model, tasks, tmp_path):
    def run(options, *more, name="eval"):
        own = json.dumps({"include_path": str(tasks)} | options)
        common = [f"policy.model_name={model}", "policy.precision=fp32", "cluster.gpus_per_node=0"]
        return evaluate(
            load_config("eval", None, [*common, f"eval.lm_eval={own}", f"logger.log_dir={tmp_path / name}", *more])
        )

    return run


def theirs(model, folder, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    backend = HFLM(load_plain(model), tokenizer=tiny_tokenizer())
    manager = TaskManager(include_path=folder, include_defaults=False)
    with patch("lm_eval.evaluator.add_env_info"), patch.object(HFLM, "get_model_info", dict):  # pip, and the Hub
        return simple_evaluate(backend, task_manager=manager, bootstrap_iters=0, **options)


def flat(responses):
    return [each for own in responses for each in flat(own)] if isinstance(responses, list | tuple) else [responses]


def assert_same(figures, samples, expected):
    for name, own in expected["samples"].items():
        saved = [row for row in samples if row["task"] == name]
        wanted = flat([row["resps"] for row in own])
        wanted = [pytest.approx(each, abs=1e-4, rel=1e-5) if isinstance(each, float) else each for each in wanted]
        assert flat([row["resps"] for row in saved]) == wanted
    for name, own in expected["results"].items():
        for key in (key for key in own if "," in key and "_stderr" not in key):
            our_name = f"val/lm_eval/{name}/{key.removesuffix(',none').replace(',', '/')}"
            assert figures[our_name] == pytest.approx(own[key], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "num_fewshot": 1,
            "limit": 5,
            "apply_chat_template": True,
            "system_instruction": "hi",
            "gen_kwargs": {"until": ["e"]},
        },
    ],
    ids=["plain", "chat"],
)
def test_each_kind_of_task_scores_as_in_lm_eval(options, ours, model, tasks, tmp_path, contacted):
    options = options | {"tasks": ["both", "read", "write"]}
    figures = ours(options)
    assert contacted == []
    samples = read_rows(tmp_path / "eval/lm_eval.jsonl")
    assert_same(figures, samples, theirs(model, tasks, **options))
    assert len({row["resps"][0][0] for row in samples if row["task"] == "write"}) > 2
    if "limit" not in options:
        assert 0 < figures["val/lm_eval/complete/acc"] < 1 and 0 < figures["val/lm_eval/write/exact_match/first"] < 1


def test_two_runs_are_compared_as_scipy_pairs_them(ours, tiny_model, tmp_path):
    from scipy import stats

    options = {"tasks": ["both", "read"]}
    figures = ours(options, name="a")
    ours(options, f"policy.model_name={tiny_model()}", name="b")
    differences = compare(tmp_path / "a", tmp_path / "b")
    for name, members in {"choose": ["choose"], "complete": ["complete"], "both": ["choose", "complete"]}.items():
        a, b = (
            [row["acc"] for row in read_rows(tmp_path / run / "lm_eval.jsonl") if row["task"] in members]
            for run in "ab"
        )
        assert differences[f"val/lm_eval/{name}/acc"].interval == pytest.approx(
            stats.ttest_rel(b, a).confidence_interval()
        )
        assert figures[f"val/lm_eval/{name}/acc_stderr"] == pytest.approx(stats.sem(a))
    for name in ("complete/perplexity", "read/word_perplexity", "read/bits_per_byte"):
        assert differences[f"val/lm_eval/{name}"].interval

    ours(options | {"limit": 4}, name="fewer")
    with pytest.raises(UserError, match="other rows"):
        compare(tmp_path / "a", tmp_path / "fewer")


def test_a_base_model_runs_a_task_s_file_beside_a_loss(ours, model, tasks, tmp_path):
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "12"}])
    options = {"tasks": [f"{tasks}/write.yaml"], "include_path": None}
    figures = ours(options, f"policy.model_name={base}", f"eval.dataset_name={texts}", "eval.metrics=[loss]")
    assert figures["val/lm_eval/write/exact_match/first"] > 0 and figures["val/loss_tokens"] == 3


def test_mistakes_are_named_before_the_model_loads(ours, tasks, tmp_path):
    unsafe = tmp_path / "unsafe.yaml"
    unsafe.write_text(f"include: {tasks}/write.yaml\ntask: unsafe\nunsafe_code: true\n")
    for options, message in [
        ({"tasks": [str(unsafe)]}, "confirm_run_unsafe_code"),
        ({"tasks": ["write"], "gen_kwargs": {"num_beams": 4}}, "no option num_beams"),
        ({"tasks": ["write"], "gen_kwargs": {"top_p": 7}}, "write: top_p"),
        ({"tasks": ["write"], "gen_kwargs": {"max_gen_toks": 128}}, "no room for a prompt"),
        ({"tasks": ["write"], "include_path": "nowhere"}, "include_path"),
    ]:
        with pytest.raises(UserError, match=message):
            ours(options)
    assert not (tmp_path / "eval").exists()


def test_a_task_that_fails_is_the_user_s_mistake(ours):
    with pytest.raises(UserError, match="lm-eval has failed"):
        ours({"tasks": ["choose"], "num_fewshot": 99})


@pytest.mark.slow
def test_an_unknown_task_gets_the_nearest_of_lm_eval_s_own(ours):
    with pytest.raises(UserError, match=r"no task 'helaswag'.* Did you mean hellaswag\?"):
        ours({"tasks": ["helaswag"]})


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_takes_turns_with_the_policy(ours, model, tasks, tmp_path, monkeypatch):
    options = {"tasks": ["choose", "write", "read"]}
    ours({"tasks": ["read"]})  # after which `datasets` reports no use of a loader
    expected = theirs(model, tasks, **options)
    monkeypatch.undo()  # Ray looks up its own address
    with patch.dict(os.environ, vllm_settings.ENVIRONMENT):
        figures = ours(options, "generation.backend=vllm", f"generation.vllm_cfg={json.dumps(vllm_settings.OPTIONS)}")
    assert_same(figures, read_rows(tmp_path / "eval/lm_eval.jsonl"), expected)
