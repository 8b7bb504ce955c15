"""Picks among the samples that PyTorch's own tests generate."""

from .program import map_tensors

SAMPLES_EACH = 4


def spread(samples):
    """Numbered samples from first to last; the first few are often empty or scalar."""
    last = len(samples) - 1
    picks = {last * pick // (SAMPLES_EACH - 1) for pick in range(SAMPLES_EACH)}
    return [(index, samples[index]) for index in sorted(picks) if samples]


def as_leaves(inputs):
    def as_leaf(tensor):
        return tensor.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(as_leaf, inputs)
