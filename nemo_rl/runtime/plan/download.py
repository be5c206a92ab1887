"""`nemo-rl download`: filling the caches ahead of a run, by opening each input as the run would."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from huggingface_hub import constants

from nemo_rl.algorithms.objective import SupervisedObjective
from nemo_rl.config.data import ENVIRONMENT_TASKS
from nemo_rl.config.run import RunConfig
from nemo_rl.data.cache import folder_of
from nemo_rl.data.sources import open_custom, open_source
from nemo_rl.errors import ServiceError, UserError
from nemo_rl.models.copies import pin_model
from nemo_rl.models.remote_code import trusting
from nemo_rl.models.tokenizer import load_tokenizer
from nemo_rl.models.weights import open_model
from nemo_rl.remote import is_url
from nemo_rl.runtime.evaluation.inputs import read_prompts, read_replies
from nemo_rl.runtime.evaluation.lm_eval_tasks import Benchmarks
from nemo_rl.runtime.plan.first_models import first_models
from nemo_rl.runtime.plan.model import ModelPlan, plan_model
from nemo_rl.runtime.plan.planning import make_objective
from nemo_rl.runtime.plan.sampling import check_length_limits, open_environments, open_rewards, plan_renderer
from nemo_rl.runtime.plan.shared_paths import data_names, model_names
from nemo_rl.runtime.supervised.launch import prepare_examples
from nemo_rl.tracking.console import Console
from nemo_rl.user_code import import_plugins


def download(config: RunConfig, *, tokenize: bool = True) -> Iterator[str]:
    """Yield a line for each input as it arrives. It needs none of the run's devices, and loads no weights."""
    import_plugins(config.plugins)
    with first_models(config, only_looking=True):  # a run that resumes needs the commits that it began with
        model = plan_model(config)
        yield from _download_inputs(config, model.template.tokenizer)
        if config.algorithm == "eval" and config.eval_parts.lm_eval:
            Benchmarks(config.eval.lm_eval)
            yield "eval.lm_eval.tasks: their data sets are ready."
        if tokenize and (config.algorithm != "eval" or config.eval_parts.rows):
            with Console(config.logger).open():
                yield _tokenize(config, model)
    yield f"Run with HF_HUB_OFFLINE=1, on nodes that see {constants.HF_HOME} (HF_HOME)."


def _download_inputs(config: RunConfig, tokenizer: Any) -> Iterator[str]:
    models = model_names(config)
    for key, name in (models | data_names(config)).items():
        if is_url(name):
            yield f"{key}: {name} is a URL, which the run reads itself. If its nodes cannot, copy it to a folder."
            continue
        if name == ENVIRONMENT_TASKS:
            continue
        if key in models:
            pinned = pin_model(name, key)
            with trusting(config.policy.trust_remote_code):
                open_model(pinned, key)
                if key != "policy.model_name":  # `plan_model` has loaded the policy's, which may be another model's
                    load_tokenizer(pinned, key)
        else:
            _open_rows(config, key, name, tokenizer)
        yield f"{key}: {name} is ready."
    if config.generates and config.env.name == "verifiers":
        with open_environments(config):  # this builds its Python, and has it load its data
            yield f"{config.algorithm}.env.verifiers.id: {config.env.verifiers.id} is ready."
    options = config.generation
    if config.generates and options.backend == "sglang" and not (options.urls or options.sglang_cfg.python):
        from nemo_rl.models.generation.sglang.environment import find_python

        yield f"generation.backend: {find_python()} is ready."


def _tokenize(config: RunConfig, model: ModelPlan) -> str:
    """Make a launch's passes over the rows, so that it finds their results in the cache. Return the line to show."""
    if any(map(is_url, data_names(config).values())):
        return "The rows are not tokenised ahead, because some are at a URL."
    if ENVIRONMENT_TASKS in data_names(config).values():
        return "The rows are not tokenised ahead, because the environment makes them."
    objective = make_objective(config)
    if isinstance(objective, SupervisedObjective):
        training, validation, _ = prepare_examples(config, model, objective)
        _ = training.fingerprint, validation.fingerprint  # a launch asks for these, and they too are cached
        return _ready(config, len(training) + len(validation))
    if config.algorithm == "eval" and not config.eval_parts.responses:
        return _ready(config, len(read_replies(config, model)))

    check_length_limits(config, model.max_seq_len)
    rows = read_prompts(config, model.template)
    with ExitStack() as stack:
        # These may need a server, a sandbox or a package that only the nodes have.
        try:
            environments = stack.enter_context(open_environments(config))
        except (UserError, ServiceError) as error:
            return f"The rows are read but not tokenised, because the environment does not start here: {error}"
        renderer = plan_renderer(config, model)
        tables = [renderer.within_limit(environments.prepare(own.table), key) for key, own in rows.items()]
        ready = _ready(config, sum(map(len, tables)))
        try:
            stack.enter_context(open_rewards(config)).check_rows(*tables)
        except UserError as error:
            return f"{ready} The run will check them against its rewards, which fails here: {error}"
    return ready


def _ready(config: RunConfig, rows: int) -> str:
    return f"{rows:,} rows are tokenised and cached in {folder_of(config.data)} (data.cache_dir)."


def _open_rows(config: RunConfig, key: str, name: str, tokenizer: Any) -> None:
    try:
        if config.data.dataset_class:  # it may download while it is read, so read it to the end
            for _ in open_custom(name, config.data, tokenizer).rows:
                pass
        else:
            open_source(name, config.data.subset)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
