"""A whole run's options."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from nemo_rl.config.checkpoint import CheckpointConfig
from nemo_rl.config.cluster import ClusterConfig
from nemo_rl.config.conditions import NO_ROWS, TRAINING_ONLY, WITHOUT_RAY
from nemo_rl.config.conflicts import conflicts, hint_conflicts
from nemo_rl.config.data import ENVIRONMENT_TASKS, GYM_REQUEST, DataConfig
from nemo_rl.config.environment import HARNESSES, EnvConfig
from nemo_rl.config.evaluation import EvalConfig, EvalParts
from nemo_rl.config.expressions import Expressions
from nemo_rl.config.generation import GenerationConfig
from nemo_rl.config.hiding import as_compared, as_saved, protect
from nemo_rl.config.logger import LoggerConfig
from nemo_rl.config.marks import COMMON, SAME_RESULT, only_in, unused_when
from nemo_rl.config.objects import PythonObject, short_name, with_readable_references
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.config.profile import ProfileConfig
from nemo_rl.config.recovery import RecoveryConfig
from nemo_rl.config.rl import DistillConfig, GRPOConfig, PPOConfig, RLConfig
from nemo_rl.config.section import Section
from nemo_rl.config.supervised import DPOConfig, KTOConfig, RMConfig, SFTConfig
from nemo_rl.config.teacher import TeacherConfig
from nemo_rl.config.training import TrainingConfig

ALGORITHMS = ("sft", "dpo", "kto", "rm", "grpo", "ppo", "distill", "eval")
SERVING_COMMANDS = ("chat", "serve")  # which are planned as an evaluation without rows


def section_of(command: str | None) -> str:
    """Return the name of the section that holds a command's own keys."""
    return "eval" if command == "generate" else command or ""


class RunConfig(Section):
    """Everything that describes a run. Make one with `load_config`."""

    name: Annotated[str | None, COMMON, SAME_RESULT] = Field(None, min_length=1)
    """The run's name. Null is made from the algorithm and the model."""
    seed: int = 42
    """The seed from which all others derive."""
    plugins: Annotated[list[str], SAME_RESULT] = Field(default_factory=list)
    """Modules, or `.py` files, that the driver, every worker and every reward process import first."""
    cluster: Annotated[ClusterConfig, SAME_RESULT] = ClusterConfig()
    policy: PolicyConfig
    data: Annotated[DataConfig, NO_ROWS] = DataConfig()
    generation: GenerationConfig = GenerationConfig()
    sft: Annotated[SFTConfig, only_in("sft")] = SFTConfig()
    dpo: Annotated[DPOConfig, only_in("dpo")] = DPOConfig()
    kto: Annotated[KTOConfig, only_in("kto")] = KTOConfig()
    rm: Annotated[RMConfig, only_in("rm")] = RMConfig()
    grpo: Annotated[GRPOConfig, only_in("grpo")] = GRPOConfig()
    ppo: Annotated[PPOConfig, only_in("ppo")] = PPOConfig()
    distill: Annotated[DistillConfig, only_in("distill")] = DistillConfig()
    eval: Annotated[EvalConfig, only_in("eval")] = EvalConfig()
    logger: Annotated[LoggerConfig, SAME_RESULT] = LoggerConfig()
    profile: Annotated[ProfileConfig, TRAINING_ONLY, unused_when("profile.steps", []), SAME_RESULT] = ProfileConfig()
    checkpoint: Annotated[CheckpointConfig, TRAINING_ONLY, SAME_RESULT] = CheckpointConfig()
    recovery: Annotated[RecoveryConfig, WITHOUT_RAY, SAME_RESULT] = RecoveryConfig()
    _command: str = PrivateAttr()
    _expressions: Expressions = PrivateAttr(default_factory=dict)  # which are saved in place of their values
    _objects: list[PythonObject] = PrivateAttr(default_factory=list)  # which the references in the fields stand for

    @property
    def algorithm(self) -> str:
        return "eval" if self.only_answers or self.only_generates else self._command

    @property
    def command(self) -> str:
        """The algorithm, or `generate`, `chat` or `serve`."""
        return self._command

    @property
    def only_answers(self) -> bool:
        """Whether the model only answers requests, under `chat` or `serve`."""
        return self._command in SERVING_COMMANDS

    @property
    def only_generates(self) -> bool:
        """Whether this is the config of `generate`, which is an evaluation without metrics and without a folder."""
        return self._command == "generate"

    @property
    def eval_parts(self) -> EvalParts:
        """What the run does, if it is an evaluation."""
        if self.only_generates:
            return EvalParts(responses=True, rewards=True, loss=False, lm_eval=False)
        return self.eval.parts

    @property
    def training(self) -> TrainingConfig:
        """The section of this run's algorithm."""
        return getattr(self, self.algorithm)

    @property
    def rl(self) -> RLConfig:
        return getattr(self, self.algorithm)

    @property
    def counts_packs(self) -> bool:
        """Whether the batch size counts packs of rows."""
        return self.algorithm == "sft" and self.sft.batch_unit == "packs"

    @property
    def generates(self) -> bool:
        """Whether the algorithm samples responses, as RL and evaluation do."""
        return hasattr(self.training, "env")

    @property
    def env(self) -> EnvConfig:
        """Of an algorithm that samples."""
        return getattr(self, self.algorithm).env

    @property
    def teacher(self) -> TeacherConfig | None:
        """The teacher's options, if the run distils."""
        teacher = getattr(self.training, "teacher", None)
        return teacher if teacher and teacher.is_set else None

    @property
    def teacher_is_the_policy(self) -> bool:
        """Whether the policy with its adapter off serves as the teacher, so that no second model is loaded."""
        teacher = self.teacher
        lora = self.policy.lora
        if not (teacher and lora.rank) or teacher.model_name or teacher.hf_config_overrides:
            return False
        if lora.init_from:  # the model that the run began with has that adapter on
            return False
        return not (self.algorithm == "distill" and self.distill.teacher.cluster.is_set)

    @property
    def max_staleness(self) -> float:
        return getattr(self.training, "max_staleness", 0)

    @property
    def serves(self) -> bool:
        return self.generation.endpoint.enabled and isinstance(self.training, RLConfig)

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.dataset_cfg.seed is None else self.data.dataset_cfg.seed

    @property
    def log_dir(self) -> Path:
        # An earlier stage's export and checkpoints go by the name of their run.
        stage = r"/(model|checkpoints(/step_(\d+)|/best|/latest)?)/*$"
        model = re.sub(stage, r"-\3", short_name(self.policy.model_name)).rstrip("-")
        name = self.name or f"{self.algorithm}-" + re.sub(r"[^\w.-]", "_", Path(model).name)
        return Path(self.logger.log_dir or f"results/{name}").expanduser()

    @property
    def save_dir(self) -> Path:
        local = None if self.checkpoint.url else self.checkpoint.save_dir
        return Path(local or self.log_dir / "checkpoints").expanduser()

    @property
    def export_dir(self) -> Path:
        return Path(self.checkpoint.export_dir or self.log_dir / "exports").expanduser()

    def protect_secrets(self, expressions: Expressions) -> None:
        """Note the `${...}` that the values came from, and keep the hidden ones out of all text from now on."""
        self._expressions = protect(self, expressions)

    def keep_alive(self, objects: list[PythonObject]) -> None:
        """Hold the Python objects that were given for some keys, for as long as this config or a copy of it exists."""
        self._objects = objects

    def as_saved(self) -> dict[str, Any]:
        """Return every option as it is saved and printed, without the other algorithms' sections that were not given.

        A value from the environment is its `${oc.env:...}` expression, and a secret that was written out is `<hidden>`.
        """
        unused = set(ALGORITHMS) - self.model_fields_set - {self.algorithm}
        saved = with_readable_references(as_saved(self, self._expressions))
        return {name: value for name, value in saved.items() if name not in unused}

    def as_compared(self) -> dict[str, Any]:
        """Return every option's real value, credentials apart. This is for comparing, and is not to be stored."""
        return with_readable_references(as_compared(self, self._expressions))

    def to_yaml(self) -> str:
        """Return the text of `config.yaml`."""
        return yaml.safe_dump(self.as_saved(), sort_keys=False, allow_unicode=True)

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        return self.as_saved().items()

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_environment_s_tasks(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        data = given.get("data", {})
        section: Any = given.get(section_of(info.context))
        match section:
            case {"env": {"name": "openenv" | "verifiers"}} if isinstance(data, dict):
                if not (data.get("dataset_name") or section.get("dataset_name")):
                    return given | {"data": data | {"dataset_name": ENVIRONMENT_TASKS}}
            case {"env": {"name": "nemo_gym"}} if isinstance(data, dict) and not data.get("prompt_key"):
                return given | {"data": data | {"prompt_key": GYM_REQUEST}}
        return given

    @model_validator(mode="after")
    def _leaves_a_harness_its_prompts(self, info: ValidationInfo) -> Self:
        env = getattr(getattr(self, section_of(info.context), None), "env", None)
        is_gym = bool(env and env.name == "nemo_gym")
        if self.data.prompt_key == GYM_REQUEST and not is_gym:
            raise ValueError(f"data.prompt_key: only the environment nemo_gym reads `{GYM_REQUEST}`")
        if not (env and env.name in HARNESSES):
            return self
        changes_prompts = {
            "system_prompt": self.data.system_prompt,
            "prompt_template": self.data.prompt_template,
            "prompt_key": self.data.prompt_key != (GYM_REQUEST if is_gym else None),
            "answer_key": self.data.answer_key,
            "ignore_columns": is_gym and self.data.ignore_columns,
            "overlong_prompts": self.data.overlong_prompts not in ("drop", "error"),
        }
        for key, is_set in changes_prompts.items():
            if is_set:
                raise ValueError(f"data.{key}: a {env.name} environment has its own prompts and answers")
        return self

    @model_validator(mode="after")
    def _fits_the_algorithm(self, info: ValidationInfo) -> Self:
        if not info.context:
            raise ValueError("make a RunConfig with load_config, which names the algorithm")
        self._command = info.context
        algorithm = self.algorithm
        if self.only_answers:
            return self
        if algorithm == "eval":
            has_data = self.eval.dataset_name or self.data.val_dataset_name or self.data.dataset_name
            if self.eval_parts.rows and not has_data:
                raise ValueError(f"{'data' if self.only_generates else 'eval'}.dataset_name: this key is required")
            if self.eval_parts.rewards and not (self.eval.env.has_a_reward or self.only_generates):
                raise ValueError("eval.env.reward: accuracy is by a reward, so it needs one")
            return self
        if not self.data.dataset_name:
            raise ValueError("data.dataset_name: this key is required")
        if self.checkpoint.export_freq and self.export_dir.resolve() == self.save_dir.resolve():
            raise ValueError("checkpoint.export_dir must be another folder than checkpoint.save_dir")
        if self.training.micro_batch_size and self.policy.max_tokens_per_micro_batch:
            raise ValueError(
                f"set {algorithm}.micro_batch_size or policy.max_tokens_per_micro_batch, and the other to null"
            )
        data = self.data
        if algorithm == "kto" and (data.chosen_key or data.rejected_key) and (data.response_key or data.label_key):
            raise ValueError("data: name a pair's columns (chosen_key, rejected_key), or response_key and label_key")
        if self.counts_packs and (data.sampler or data.dataset_shares):
            key = "sampler" if data.sampler else "dataset_shares"
            raise ValueError(f"data.{key} chooses single rows, so it cannot be used with sft.batch_unit=packs")
        if isinstance(self.training, RLConfig) and (found := list(conflicts(self.rl, algorithm, self.generation))):
            raise ValueError("\n".join(found))
        if self.teacher and (found := list(hint_conflicts(self.teacher, algorithm, self.data, self.policy.layout))):
            raise ValueError("\n".join(found))
        return self
