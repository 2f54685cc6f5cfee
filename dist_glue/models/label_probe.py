"""Whether a pretrained model already predicts a task's label words."""

import numpy as np
import torch

from dist_glue.data.examples import TaskData
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.pooled_outputs import build_streamed_model, pack_rows

# A model gives the label words nearly all of its probability or little of it, so a few rows suffice.
ROW_COUNT, MAX_LENGTH = 8, 96
MIN_LABEL_PROBABILITY = 0.5
# Pre-trained on GLUE. Each gives over 0.99 on every task, so the seconds of a probe are saved.
GLUE_PRETRAINED_MODELS = ("google-t5/t5-small", "google-t5/t5-base", "google-t5/t5-large")


@torch.no_grad()
def compute_label_probability(pretrained: PretrainedWeights, data: TaskData) -> float:
    """Return the mean probability, over the full vocabulary, that the first output token starts a label."""
    head, device = pretrained.backbone.language_head, torch.device("cpu")
    assert head is not None
    examples = data.train.select_rows(np.arange(min(ROW_COUNT, len(data.train))))
    dataset = pretrained.encode_texts(data.task, examples.texts, MAX_LENGTH, "longest")
    batches = [pack_rows(dataset, np.array([row]), device) for row in range(len(dataset))]
    model = build_streamed_model(pretrained, device)
    hidden_states = model(batches, torch.tensor([head.start_token_id]))[:, 0] * head.input_scale
    del model
    logits = [hidden_states @ rows.float().T for _, rows in pretrained.iterate_chunks(pretrained.head_name)]
    probabilities = torch.cat(logits, 1).softmax(-1)
    verbalizer = data.task.objective.create_verbalizer(pretrained.tokenizer)
    first_token_ids = sorted({token_ids[0] for token_ids in verbalizer.label_token_ids})
    return probabilities[:, first_token_ids].sum(1).mean().item()


def predicts_label_words(pretrained: PretrainedWeights, data: TaskData) -> bool:
    if pretrained.location in GLUE_PRETRAINED_MODELS:
        return True
    return compute_label_probability(pretrained, data) > MIN_LABEL_PROBABILITY
