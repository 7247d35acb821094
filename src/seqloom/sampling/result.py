"""What a call asks of a device, and what `Sampler.draw` gives back."""

from typing import Any, NamedTuple

# What a call wants. Plain ints, since an Enum's lookup shows in the time of a small call.
TOKENS, SCORES, FILTERED = range(3)


class Draw(NamedTuple):
    """Drawn tokens and their natural log-probabilities, as arrays or tensors like the logits.

    Logits of one dimension give an int, two floats and two vectors.
    """

    tokens: Any
    """int64 (rows,)."""
    logprobs: Any
    """(rows,): under the distribution that was drawn from, after every option."""
    raw_logprobs: Any
    """(rows,): under the model's own distribution, the softmax of the logits as given."""
    top_tokens: Any
    """int64 (rows, top): the model's best ids, best first; -1 past its last with any mass."""
    top_logprobs: Any
    """(rows, top): their log-probabilities under the model's own distribution."""
