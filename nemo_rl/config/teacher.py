"""Options of the teacher in distillation: `distill.teacher` on the student's samples, `sft.teacher` on fixed rows."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NegativeFloat, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from nemo_rl.config.cluster import DevicesConfig
from nemo_rl.config.marks import COMMON, SAME_RESULT, unused_unless, unused_when
from nemo_rl.config.policy import ConfigOverrides
from nemo_rl.config.section import Location, Section

# The options that one sampled token's log-prob cannot serve, with their defaults.
_OF_WHOLE_DISTRIBUTIONS = {"divergence": "reverse_kl", "top_k": None, "temperature": 1.0}


class TeacherConfig(Section):
    """The model that the policy learns to imitate, and how their next-token distributions are compared."""

    model_name: Location | None = Field(None, min_length=1)
    """The teacher, which is named in the same ways as `policy.model_name` and needs the policy's vocabulary. With a
    `hint`, null is the model that the run began with."""
    hint: str | None = None
    """What the teacher reads in place of the user's message. `{prompt}` stands for that message, and `{NAME}` for a
    column of the row, such as a solution that the student does not see."""
    coeff: PositiveFloat = 1.0
    """The weight of the divergence from the teacher in the loss."""
    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "js"] = "reverse_kl"
    """KL(student || teacher), KL(teacher || student), a weighted sum of the two, or the Jensen-Shannon divergence."""
    forward_weight: Annotated[float, unused_unless("divergence", "mixed_kl")] = Field(0.5, ge=0, le=1)
    """The forward KL's share in `mixed_kl`. The reverse KL has the rest."""
    js_beta: Annotated[float, unused_unless("divergence", "js")] = Field(0.5, gt=0, lt=1)
    """The teacher's share in the mixture that `js` compares both models with."""
    temperature: PositiveFloat = 1.0
    """Divide both models' logits by this, in the divergence alone."""
    top_k: PositiveInt | None = None
    """Compare only this many of the likeliest tokens. Null compares the whole vocabulary."""
    top_k_of: Annotated[Literal["teacher", "student"], unused_when("top_k", None)] = "teacher"
    """The model whose likeliest tokens are compared."""
    other_tokens: Annotated[Literal["renormalize", "bucket", "drop"], unused_when("top_k", None)] = "renormalize"
    """The tokens outside `top_k` are left out of both softmaxes (`renormalize`), count together as one more token
    (`bucket`), or only lose their terms of the sum (`drop`)."""
    min_logprob: Annotated[NegativeFloat | None, unused_when("top_k", None)] = None
    """Raise both models' log-probs of the `top_k` tokens to at least this, so that no rare token dominates."""
    min_divergence: Annotated[float | None, unused_unless("other_tokens", "drop")] = None
    """Raise a token's divergence to at least this. With `drop`, the sum can be negative."""
    hf_config_overrides: ConfigOverrides = Field(default_factory=dict)
    """Changes to the teacher's `config.json`."""

    @property
    def is_set(self) -> bool:
        return bool(self.model_name or self.hint)

    @property
    def is_exact(self) -> bool:
        """Whether whole distributions are compared, which puts the teacher in the policy's layout."""
        return True

    @model_validator(mode="after")
    def _hint_keeps_the_prompt(self) -> Self:
        if self.hint is not None and "{prompt}" not in self.hint:
            raise ValueError("hint needs {prompt}, which stands for the user's message")
        return self


class OnPolicyTeacherConfig(TeacherConfig):
    """The model that judges each token of the student's own samples."""

    model_name: Annotated[Location | None, COMMON] = Field(None, min_length=1)
    """The teacher, which is named in the same ways as `policy.model_name` and needs the policy's vocabulary. With a
    `hint`, null is the model that the run began with."""
    coeff: PositiveFloat = 1.0
    """The weight of the divergence from the teacher, relative to the advantages of any reward."""
    estimator: Literal["k1", "full"] = "k1"
    """`k1` subtracts the sampled token's log-ratio to the teacher from its advantage. `full` adds the exact divergence
    to the loss, and is the default if you set `divergence`, `top_k` or `temperature`."""
    clip: PositiveFloat | None = None
    """The largest size of a token's log-ratio to the teacher, or of its exact divergence. Null sets no limit."""
    cluster: Annotated[DevicesConfig, SAME_RESULT] = DevicesConfig()

    @property
    def is_exact(self) -> bool:
        return self.estimator == "full"

    @model_validator(mode="before")
    @classmethod
    def _estimator_fits_the_divergence(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        changed = [name for name, default in _OF_WHOLE_DISTRIBUTIONS.items() if given.get(name, default) != default]
        if changed and given.get("estimator") == "k1":
            raise ValueError(f"{changed[0]} needs estimator=full, because k1 sees only the sampled token")
        return {"estimator": "full"} | given if changed else given


class FixedDataTeacherConfig(TeacherConfig):
    """A model whose distributions SFT learns at the trained tokens, in place of the tokens themselves."""

    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "js"] = "forward_kl"
    """KL(student || teacher), KL(teacher || student), a weighted sum of the two, or the Jensen-Shannon divergence."""
    sft_loss_weight: NonNegativeFloat = 0.0
    """The weight of SFT's usual loss beside the divergence."""
