"""An oracle for a window that uses none of our code: one forward without a cache, under a mask made by hand."""

import torch


def log_probabilities(model, ids, window=None, prefilled=0):
    """`[tokens, vocab]`, for a list of ids. The first `prefilled` see all that is before them."""
    mask = None
    if window:
        distance = torch.arange(len(ids)).unsqueeze(1) - torch.arange(len(ids))
        is_too_far = distance >= window
        is_too_far[:prefilled] = False
        mask = torch.zeros(distance.shape).masked_fill((distance < 0) | is_too_far, -torch.inf)[None, None]
    return model(torch.tensor([ids]), attention_mask=mask, use_cache=False).logits[0].log_softmax(1)


def log_likelihood(model, context, continuation, window=None):
    found = log_probabilities(model, context + continuation[:-1], window, len(context) - 1)[len(context) - 1 :]
    return float(found[range(len(continuation)), continuation].sum())


def greedy(model, context, count, window=None):
    ids = list(context)
    for _ in range(count):
        ids.append(int(log_probabilities(model, ids, window, len(context))[-1].argmax()))
    return ids[len(context) :]
