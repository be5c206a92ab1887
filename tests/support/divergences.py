"""The divergences of distillation, written out with torch's distributions."""

import torch
from torch.distributions import Categorical, kl_divergence


def plain_divergence(form, student, teacher):
    """Return the divergence at each position of two models' logits. `form` has the options."""
    student = (student.double() / form.temperature).softmax(-1)
    teacher = (teacher.detach().double() / form.temperature).softmax(-1)
    if form.top_k:
        assert form.other_tokens != "drop", "that sum is no divergence of two distributions"
        top = (teacher if form.top_k_of == "teacher" else student).topk(form.top_k).indices
        student, teacher = student.gather(1, top), teacher.gather(1, top)
        if form.other_tokens == "bucket":
            student, teacher = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (student, teacher))
    student, teacher = Categorical(student), Categorical(teacher)  # which normalises them
    if form.divergence == "js":
        beta = form.js_beta
        mixture = Categorical(beta * teacher.probs + (1 - beta) * student.probs)
        return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)
    weight = {"forward_kl": 1, "reverse_kl": 0, "mixed_kl": form.forward_weight}[form.divergence]
    return weight * kl_divergence(teacher, student) + (1 - weight) * kl_divergence(student, teacher)
