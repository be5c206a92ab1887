"""Exact divergences between two models' next-token distributions, whose logits may be split over tensor ranks."""

import math
from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from nemo_rl.config.teacher import TeacherConfig
from nemo_rl.models.policy.collectives import Group, all_gather, size, sum_parts

_EXCLUDED_LOGIT = -1e20  # finite, so that a rank without any of the compared tokens gives no NaN


@dataclass(frozen=True)
class Divergence:
    """How the student is compared with a teacher or a reference. The fields are the options of `TeacherConfig`."""

    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "js"] = "reverse_kl"
    forward_weight: float = 0.5
    js_beta: float = 0.5
    temperature: float = 1.0
    top_k: int | None = None
    top_k_of: Literal["teacher", "student"] = "teacher"
    other_tokens: Literal["renormalize", "bucket", "drop"] = "renormalize"
    min_logprob: float | None = None
    min_divergence: float | None = None

    @classmethod
    def from_config(cls, options: TeacherConfig) -> "Divergence":
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def __call__(self, student: Tensor, teacher: Tensor, group: Group = None) -> Tensor:
        """Return the divergence at each position, from logits of [positions, this rank's share of the vocabulary]."""
        if self.temperature != 1:
            student = student / self.temperature
            teacher = teacher / self.temperature
        if self.top_k:
            own = self._of_the_top_tokens(student, teacher, self.top_k, group)
        else:
            own = self._terms(_log_softmax(student, group), _log_softmax(teacher, group)).sum(-1)
        total = sum_parts(own, group)
        if self.top_k and self.other_tokens == "drop" and self.min_divergence is not None:
            return total.clamp(min=self.min_divergence)
        return total

    def _terms(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return each token's term of the divergence, from its two log-probs."""
        if self.divergence == "reverse_kl":
            return _kl(student, teacher)
        if self.divergence == "forward_kl":
            return _kl(teacher, student)
        if self.divergence == "mixed_kl":
            return self.forward_weight * _kl(teacher, student) + (1 - self.forward_weight) * _kl(student, teacher)
        beta = self.js_beta
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)

    def _of_the_top_tokens(self, student: Tensor, teacher: Tensor, count: int, group: Group) -> Tensor:
        """Return this rank's part of the divergence over the likeliest tokens."""
        is_top = _is_among_the_largest(teacher if self.top_k_of == "teacher" else student.detach(), count, group)
        if self.other_tokens == "renormalize":
            student = student.where(is_top, _EXCLUDED_LOGIT)
            teacher = teacher.where(is_top, _EXCLUDED_LOGIT)
        student = _log_softmax(student, group)
        teacher = _log_softmax(teacher, group)
        floor = self.min_logprob or -math.inf
        own = self._terms(student.clamp(min=floor), teacher.clamp(min=floor)).where(is_top, 0).sum(-1)
        if self.other_tokens == "bucket":
            rests = [_logsumexp(each.masked_fill(is_top, _EXCLUDED_LOGIT), group) for each in (student, teacher)]
            own = own + self._terms(*rests)[:, 0] / size(group)  # every rank has this term
        return own


REVERSE_KL = Divergence()


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return first.exp() * (first - second)


def _log_softmax(logits: Tensor, group: Group) -> Tensor:
    return logits - _logsumexp(logits, group)


def _logsumexp(logits: Tensor, group: Group) -> Tensor:
    """Reduce over the whole vocabulary, to [positions, 1]."""
    return all_gather(logits.logsumexp(-1, keepdim=True), group, dim=1).logsumexp(-1, keepdim=True)


def _is_among_the_largest(logits: Tensor, count: int, group: Group) -> Tensor:
    """Mark the `count` largest logits of the whole vocabulary. All that tie with the last count too, on any rank."""
    own = logits.topk(min(count, logits.shape[1])).values
    own = torch.nn.functional.pad(own, (0, count - own.shape[1]), value=-torch.inf)
    return logits >= all_gather(own, group, dim=1).topk(count).values[:, -1:]
