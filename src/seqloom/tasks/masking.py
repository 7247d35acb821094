"""The kernels that choose and hide the targets of masked language modelling.

They choose among words. Without whole-word masking, each token that may be chosen is a word.
"""

import numpy as np
from numpy.typing import NDArray

from seqloom.compiled import helper, kernel
from seqloom.randomness import below, philox
from seqloom.tasks.fill import LENGTH, PLACE, Ids, Table, set_all, write_ids, write_labels
from seqloom.tasks.task import IGNORED

# What each id of the vocabulary is. Ids past the table's end are like its last entry.
NEVER, OPENS_WORD, CONTINUES_WORD = range(3)
Kinds = NDArray[np.uint8]

_SURVEY_KEY = 0
_TRIES = 16


@kernel
def count_chosen(
    table: Table,
    frames: Table,
    spans: Table,
    kinds: Kinds,
    rate: float,
    work: Table,
    counts: NDArray[np.int32],
) -> None:
    """Count the tokens that `hide` will choose in each example. `work` is (4, longest)."""
    for line in range(len(spans)):
        ids, labels = work[2, : spans[line, LENGTH]], work[3, : spans[line, LENGTH]]
        write_ids(table, frames, spans, line, ids)
        write_labels(table, frames, spans, line, ids, labels)
        words, tokens = _list_words(labels, kinds, work[0], work[1])
        wanted = min(max(round(rate * tokens), 1), tokens)
        singles = 0
        for size in work[1, :words]:
            singles += size == 1
        if singles < wanted:  # whole words may not add up to that, so fix a sum that they reach
            wanted = _choose(work[0, :words], work[1, :words], wanted, _SURVEY_KEY, len(ids))[1]
        counts[line] = wanted


@kernel
def hide(
    ids: Ids,
    labels: Ids,
    spans: Table,
    examples: Ids,
    counts: NDArray[np.int32],
    kinds: Kinds,
    ordinary: NDArray[np.int64],
    mask: int,
    key: int,
    work: Table,
) -> None:
    """Choose counts[example] tokens of each example, label only those, and replace them 80/10/10.

    `ids` and `labels` are flat, as `fill` wrote them. `work` is (2, longest).
    """
    for line, example in enumerate(examples):
        span = slice(spans[line, PLACE], spans[line, PLACE] + spans[line, LENGTH])
        own_ids, own_labels = ids[span], labels[span]
        picked = 0
        for attempt in range(_TRIES + 1):
            words = _list_words(own_labels, kinds, work[0], work[1])[0]
            try_key, stream = key + attempt, example
            if attempt == _TRIES:  # the order that `count_chosen` took is sure to reach its sum
                try_key, stream = _SURVEY_KEY, len(own_ids)
            picked, tokens = _choose(
                work[0, :words], work[1, :words], counts[example], try_key, stream
            )
            if tokens == counts[example]:
                break
        set_all(own_labels, IGNORED)
        for word in range(picked):
            for place in range(work[0, word], work[0, word] + work[1, word]):
                own_labels[place] = own_ids[place]
                draws = philox(key, example, 2 * place + 1)
                tenth = below(draws[0], 10)
                if tenth < 8:
                    own_ids[place] = mask
                elif tenth == 8:
                    own_ids[place] = ordinary[below(draws[1], len(ordinary))]


@helper
def _list_words(labels: Ids, kinds: Kinds, starts: Ids, sizes: Ids) -> tuple[int, int]:
    """List the words of labelled tokens that may be chosen; return their number and tokens."""
    words, tokens, inside = 0, 0, False
    for place, label in enumerate(labels):
        kind = kinds[min(label, len(kinds) - 1)] if label >= 0 else NEVER
        if kind != NEVER:
            opens = kind == OPENS_WORD or not inside
            starts[words], sizes[words] = place, 0  # kept only if this token opens a word
            words += opens
            sizes[words - 1] += 1
            tokens += 1
        inside = kind != NEVER
    return words, tokens


@helper
def _choose(starts: Ids, sizes: Ids, wanted: int, key: int, stream: int) -> tuple[int, int]:
    """Move random words to the front while they fit `wanted` tokens.

    Returns their number and their tokens. If no word fits, the shortest is taken.
    """
    picked, tokens, shortest = 0, 0, 0
    draws = philox(key, stream, 0)
    for word in range(len(starts)):
        if tokens == wanted:
            break
        if word and not word % 4:
            draws = philox(key, stream, 2 * word)
        _swap(starts, sizes, word, word + below(draws[word % 4], len(starts) - word))
        if tokens + sizes[word] <= wanted:
            tokens += sizes[word]
            _swap(starts, sizes, word, picked)
            picked += 1
        elif sizes[word] < sizes[shortest]:
            shortest = word
    if wanted and not picked:
        _swap(starts, sizes, 0, shortest)
        return 1, sizes[0]
    return picked, tokens


@helper
def _swap(starts: Ids, sizes: Ids, here: int, there: int) -> None:
    starts[here], starts[there] = starts[there], starts[here]
    sizes[here], sizes[there] = sizes[there], sizes[here]
