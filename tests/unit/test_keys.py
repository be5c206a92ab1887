"""Every option is really read: by a tiny run, by a formula, or else by the part that needs more than this process."""

import ast
from fnmatch import fnmatchcase
from string import ascii_letters

import pytest

from nemo_rl import evaluate, load_config, train
from nemo_rl.algorithms.advantages import formulas
from nemo_rl.algorithms.losses import aggregation, covariance, surrogates
from nemo_rl.config.ignored import IGNORED_KEYS
from nemo_rl.config.objective import ESTIMATORS, LOSSES, AdvantageConfig, PolicyLossConfig
from nemo_rl.config.run import RunConfig
from nemo_rl.config.schema import is_section
from nemo_rl.user_options import parameters
from tests.support.reads import PACKAGE, declared, recording_reads
from tests.support.runs import stage_overrides

# What no tiny run reaches, by what it would need. The option must be read in the named file or folder.
READ_ELSEWHERE = {
    "a Ray cluster": {"cluster.ray.*": "distributed", "cluster.network.*": "distributed"},
    "a worker's fault": {"recovery.node_wait_seconds": "distributed/timeouts.py"},
    "an engine": {
        "generation.vllm_cfg.*": "models/generation/vllm",
        "generation.sglang_cfg.*": "models/generation/sglang",
    },
    "another backend": {
        "policy.megatron_cfg.*": "models/policy",
        "*.backend_kwargs": "runtime",
    },
    "a tracker's process": {"logger.*.*": "tracking/trackers", "logger.*sample*": "tracking/trackers"},
    "a server": {
        "generation.endpoint.*": "rollouts/endpoint",
        "generation.endpoint.api_key": "runtime",
        "grpo.env.remote.*": "environments/remote.py",
        "grpo.env.user.*": "environments",
        "grpo.env.judge.*": "environments",
    },
    "an environment's own programs or data": {
        "grpo.env.sandbox.*": "environments/sandbox.py",
        "grpo.env.code.*": "environments/standard/code.py",
        "grpo.env.sql.*": "environments/standard/sql.py",
        "grpo.env.search.*": "environments/standard/search.py",
        "grpo.env.skyrl_gym.*": "environments/standard/skyrl_gym.py",
        "grpo.env.openenv.*": "environments/openenv",
        "grpo.env.verifiers.*": "environments/verifiers",
        "grpo.env.nemo_gym.*": "environments/nemo_gym",
    },
    "a prompt that asks for brevity": {"grpo.shaping.brevity.*": "rollouts/shaping.py"},
    "a policy that calls tools": {
        "grpo.env.tool_timeout": "environments/tools",
        "grpo.env.max_calls_per_turn": "environments",
    },
    "lm-eval": {"eval.lm_eval.*": "runtime/evaluation"},
    "images and videos": {"data.media.*": "data"},
}
# These are looked up by their names, in a config that is being loaded or has been dumped, so no read of a field shows.
READ_BY_NAME = {
    "policy.dtensor_cfg.enabled": "config/policy.py",  # only checked against `megatron_cfg.enabled`
    "generation.model_name": "config/compose.py",
    "policy.megatron_cfg.*_size": "config/parallel.py",
    "grpo.*.kwargs": "algorithms",
}

USER_CODE = """
def margin(chosen_scores, rejected_scores):
    return rejected_scores - chosen_scores

import json


def rows(path):
    return [json.loads(line) for line in open(path)]


class InOrder:
    def __init__(self, data_source):
        self.count = len(data_source)

    def __iter__(self):
        return iter(range(self.count))


def user(messages):
    return "Say more than that, please."


def estimator(batch):
    return batch.spread(batch.scalars["reward"])


def loss(logprobs, advantages):
    return -logprobs * advantages
"""


def fields(section=RunConfig, prefix=""):
    """Return each field with the first key that it has."""
    found = {}
    for name, field in section.model_fields.items():
        if is_section(field.annotation):
            found = fields(field.annotation, f"{prefix}{name}.") | found
        else:
            found.setdefault(declared(section, name), prefix + name)
    return found


def run_everything(folder, model):
    """Run each algorithm for a step, with the features on that bring options of their own."""
    (folder / "own.py").write_text(USER_CODE)
    own = f"{folder}/own.py"

    def run(algorithm, *overrides):
        base = [*stage_overrides(algorithm, folder, model), "logger={console: false, report: false}"]
        if algorithm == "eval":
            return evaluate(load_config(algorithm, None, [*base, *overrides]))
        short = f"{algorithm}={{max_num_steps: 1, val_at_start: false}}"
        return train(load_config(algorithm, None, [*base, short, *overrides]))

    sft = [
        "policy.lora.rank=2",
        "sft={lr_schedule: cosine, warmup_steps: 1}",
        f"data={{dataset_class: '{own}:rows', sampler: '{own}:InOrder', tokenization: {{max_length: 12}}}}",
        "data.tokenization.truncation_side=left",
        "checkpoint={save_best: true, export_freq: 1}",
        "profile={steps: [1], tool: null}",
    ]
    run("sft", *sft)
    run("sft", *sft, "sft.max_num_steps=2", "seed=1", "checkpoint.allow_changes=true")  # resumes
    run("sft", f"sft.teacher={{model_name: {model}, hint: '{{prompt}}!'}}", f"logger.log_dir={folder}/taught")
    run("dpo")
    for loss in ("simpo", "orpo"):
        run("dpo", f"dpo.preference_loss={loss}", f"logger.log_dir={folder}/{loss}")
    run("kto")
    run("rm", f"rm.loss.name={own}:margin", f"logger.log_dir={folder}/own_loss")
    reward = f"model:{run('rm').checkpoint}"  # which, unlike a function, needs no process
    run(
        "grpo",
        f"grpo.env={{reward: '{reward}', max_turns: 2, max_observation_chars: 9, user: {{function: '{own}:user'}}}}",
        f"generation.stop_strings={list(ascii_letters)}",  # or a random model's first turn would never end
        f"grpo={{advantage: {{name: '{own}:estimator'}}, loss: {{name: '{own}:loss'}}}}",
        "grpo={shaping: {overlong_buffer: 2}, dynamic_sampling: {mode: replace}, fire: {enabled: true}}",
        "grpo={importance_sampling: {level: token}, resampling: {method: pow}}",
        "grpo={rejection: {max_error: 9}, advantage: {whiten: true}}",
    )
    critic = "ppo={max_num_steps: 2, critic: {lr_schedule: cosine, warmup_ratio: 0.5}}"
    run("ppo", f"ppo.env.reward={reward}", "ppo.kl_reward={coeff: 0.1, target: 1}", critic)
    cut = "data={max_prompt_length: 8, overlong_prompts: left}"
    run("distill", "distill.env.reward=null", f"distill.teacher.model_name={model}", cut)
    run("eval", f"eval.env.reward={folder}/reward.py:reward", "eval.env.num_workers=1")


def read_by_formulas():
    """An estimator or a loss is given the options that its parameters name."""
    estimators = [getattr(formulas, estimator.function) for estimator in ESTIMATORS.values()]
    losses = [getattr(surrogates, name) for name in LOSSES]
    losses += [*covariance.CHOOSERS.values(), *aggregation.AGGREGATIONS.values()]
    return {
        declared(section, name)
        for section, functions in [(AdvantageConfig, estimators), (PolicyLossConfig, losses)]
        for function in functions
        for name in parameters(function)
        if name in section.model_fields
    }


def names_in(place):
    """Return the attributes that a file or folder reads, and the texts by which it may look a field up."""
    path, names = PACKAGE / place, set()
    for file in [path] if path.is_file() else path.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.add(node.value)
    return names


@pytest.fixture(scope="module")
def reads(tmp_path_factory, tiny_model):
    with recording_reads() as found:
        run_everything(tmp_path_factory.mktemp("runs"), tiny_model())
    return found | read_by_formulas()


def test_every_option_is_read(reads):
    unread = {key for field, key in fields().items() if field not in reads} - IGNORED_KEYS.keys()
    for places in [READ_BY_NAME, *READ_ELSEWHERE.values()]:
        for pattern, place in places.items():
            names = names_in(place)
            found = {key for key in unread if fnmatchcase(key, pattern) and names & {key, key.rpartition(".")[2]}}
            unread -= found
            if not found:
                unread.add(f"{pattern} needs no exception")
    assert not unread, f"Nothing reads {sorted(unread)}"


def test_no_run_reads_an_ignored_key(reads):
    assert [key for field, key in fields().items() if field in reads and key in IGNORED_KEYS] == []


def test_checking_saving_and_comparing_a_config_are_not_reads():
    with recording_reads() as found:
        config = load_config("sft", None, ["policy.model_name=m", "data.dataset_name=d", "sft.warmup_steps=1"])
        config.to_yaml()
        config.as_compared()
    assert not found
