"""A text classifier as the reward model: a reply earns the probability of one label.

    python grpo_custom.py --data prompts.jsonl --reward examples/classifier_reward.py:classify \\
        --correct_reward 0.9 --kl_coef 0.05 --lora_rank 16

By default it pays for positive sentiment. CLASSIFIER names another model or a folder, and
CLASSIFIER_LABEL its label. It pays a loop of praise too, so keep the KL penalty.
"""

import os
from typing import Any

from transformers import pipeline

import trierl

MODEL = os.environ.get("CLASSIFIER", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
LABEL = os.environ.get("CLASSIFIER_LABEL", "POSITIVE")
MOST_TOKENS = 512  # that the classifier reads

classifier: Any = pipeline("text-classification", model=MODEL, top_k=None, batch_size=16)
classifier.tokenizer.split_special_tokens = True  # so a "[SEP]" in a reply stays text
if LABEL not in (labels := list(classifier.model.config.id2label.values())):
    raise trierl.UserError(f"set CLASSIFIER_LABEL to one of {labels}, the labels of {MODEL}")


def classify(completions: list[Any], **kwargs: Any) -> list[float]:
    """An empty reply earns 0. So does one too long to read, as its end could say anything."""
    texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    readable = [text for text in dict.fromkeys(texts) if can_read(text)]
    results = classifier(readable) if readable else []
    rewards = {
        text: next(x["score"] for x in scores if x["label"] == LABEL)
        for text, scores in zip(readable, results, strict=True)
    }
    return [rewards.get(text, 0.0) for text in texts]


def can_read(text: str) -> bool:
    length = len(classifier.tokenizer(text, verbose=False)["input_ids"])
    return classifier.tokenizer.num_special_tokens_to_add() < length <= MOST_TOKENS
