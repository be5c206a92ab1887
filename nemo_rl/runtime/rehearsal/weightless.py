"""Local copies of a job's models that have everything but the weights, so that nothing can download those."""

import json
import shutil
from pathlib import Path

from nemo_rl.config.policy import is_jinja
from nemo_rl.config.run import RunConfig
from nemo_rl.models.hub import CONFIG_FILES
from nemo_rl.models.huggingface import load_model_config, make_classifier
from nemo_rl.models.origin import Origin, loading, locate_configs
from nemo_rl.models.tokenizer import NAMED_TEMPLATES
from nemo_rl.runtime.plan.first_models import first_models
from nemo_rl.runtime.plan.model import refuse_own_output
from nemo_rl.runtime.plan.shared_paths import model_names
from nemo_rl.runtime.rehearsal.changes import with_options
from nemo_rl.runtime.rehearsal.checklist import Checklist

_ABOUT_WEIGHTS = ("*.index.json", "adapter_config.json")


def without_weights(config: RunConfig, folder: Path, checklist: Checklist) -> RunConfig:
    """Return the config with each model that it names replaced by a weightless copy in `folder`."""
    models = model_names(config)
    copies = {}
    with first_models(config, only_looking=True):  # a job that resumes keeps the commits that it began with
        for key, name in (models | _models_that_lend_files(config)).items():
            copies[key] = folder / key
            with loading(key, name):
                origin = locate_configs(name)
                _copy_model(origin, copies[key], key)
            checklist.real_names[str(copies[key])] = name
            if key in models:
                refuse_own_output(config, origin.folder, name, key)
            if key in models and origin.base:
                checklist.add_gap(f"{key}: the adapter that it starts from. Its base stands in for the two.")
    return with_models(config, copies)


def with_models(config: RunConfig, folders: dict[str, Path]) -> RunConfig:
    """Return the config with these folders as its models. The keys are those of `model_names`."""
    options: dict[str, object] = {key: str(folder) for key, folder in folders.items()}
    reward_key = f"{config.algorithm}.env.reward"
    if reward_key in folders:
        reward = f"model:{options.pop(reward_key)}"
        if config.env.reward:
            options[reward_key] = reward
        else:
            parts = config.env.rewards
            changed = {name: with_options(part, {"reward": reward}) for name, part in parts.items() if part.model}
            options[f"{config.algorithm}.env.rewards"] = parts | changed
    if config.generation.model_name == config.policy.model_name:
        options["generation.model_name"] = None
    return with_options(config, options)


def copy_configs(source: Path, target: Path) -> None:
    """Copy a model's configs, tokenizer, templates and code."""
    target.mkdir(parents=True, exist_ok=True)
    for pattern in (*CONFIG_FILES, "additional_chat_templates/*.jinja"):
        for file in source.glob(pattern):
            if file.is_file() and not any(map(file.match, _ABOUT_WEIGHTS)):
                copy = target / file.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)


def _models_that_lend_files(config: RunConfig) -> dict[str, str]:
    """Return the models from which the policy takes only a tokenizer or a chat template, by their keys."""
    names = {}
    if config.policy.tokenizer_name:
        names["policy.tokenizer_name"] = config.policy.tokenizer_name
    template = config.policy.chat_template
    if template and not is_jinja(template) and template not in NAMED_TEMPLATES:
        path = Path(template).expanduser()
        is_a_file = path.is_file() or path.suffix in (".jinja", ".j2", ".jinja2")
        if path.is_dir() or ("/" in template and not is_a_file):
            names["policy.chat_template"] = template
    return names


def _copy_model(origin: Origin, target: Path, key: str) -> None:
    """Copy a model's files. An adapter becomes its base, with the adapter's tokenizer and kind of head."""
    if not origin.base:
        copy_configs(Path(origin.files), target)
        return
    _copy_model(locate_configs(origin.base), target, key)
    base_config = (target / "config.json").read_bytes()
    copy_configs(Path(origin.files), target)
    (target / "config.json").write_bytes(base_config)
    adapter = json.loads(Path(origin.files, "adapter_config.json").read_bytes())
    if adapter.get("task_type") == "SEQ_CLS":
        make_classifier(load_model_config(str(target), key)).save_pretrained(target)
