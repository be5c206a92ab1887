"""A batch as a teacher with a hint reads it."""

import numpy as np

from nemo_rl.batch import Batch, Sample
from nemo_rl.errors import UserError


def with_hints_applied(batch: Batch) -> Batch:
    """Return the samples with each one's beginning replaced as its hint says. The trained tokens stay the same."""
    if batch.hints is None:
        raise UserError("The teacher needs a hint for each sample. Give the rows the columns that teacher.hint names.")
    groups = batch.scalars["group"].tolist()
    samples = []
    for index, (tokens, trained) in enumerate(zip(batch.rows("tokens"), batch.rows("trained"), strict=True)):
        original, replacement = batch.hints[index]
        start = len(original)
        if tuple(tokens[:start].tolist()) != tuple(original) or trained[:start].any():
            raise UserError(
                "teacher.hint goes into the row's own prompt, and a sample does not begin with that prompt. "
                "An environment or an agent may have written another."
            )
        hinted = np.concatenate([np.array(replacement, np.int64), tokens[start:].numpy()])
        mask = np.concatenate([np.zeros(len(replacement), bool), trained[start:].numpy()])
        samples.append(Sample(hinted, mask, groups[index], index))
    return Batch.from_samples(samples)
