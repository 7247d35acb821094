"""Text to ids: exactly the tokenizer's, by the fastest route that gives them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.checks import one_of
from seqloom.text.encoded import Encoded
from seqloom.text.reference import FastReference
from seqloom.text.specials import Spellings
from seqloom.text.splitting import PythonReference, SentencePieceReference
from seqloom.text.tokenizer import describe, load_tokenizer, sentencepiece_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    """Gives the content ids of texts: no special token is added, and nothing is cut or padded.

    `tokenizer` is anything that `load_tokenizer` takes, and is never changed. `markers` maps text
    to the one token that it stands for. Text that spells a special token becomes ordinary pieces
    if `special_text` is "literal", and that token if it is "tokens". Threads may share an encoder.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        markers: Mapping[str, str] | None = None,
        special_text: str = "literal",
    ) -> None:
        self.special_text = one_of("special_text", special_text, ("literal", "tokens"))
        self.tokenizer: PreTrainedTokenizerBase = load_tokenizer(tokenizer)
        self.facts = describe(self.tokenizer)
        self.spellings = Spellings(self.tokenizer, markers)
        self._routes: dict[bool, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_routes": {}}

    def encode(self, texts: pa.Array, parse_specials: bool | None = None) -> Encoded:
        """Return the uint32 ids of `texts`, an Arrow array of strings, and their `spelled` flags.

        `parse_specials`, if given, overrides `special_text`.
        """
        if parse_specials is None:
            parse_specials = self.special_text == "tokens"
        encoded: Encoded = self._route(parse_specials).encode(texts)
        encoded.spelled = self.spellings.spelled(texts)
        return encoded

    def encode_with_offsets(
        self, texts: list[str], parse_specials: bool
    ) -> tuple[Encoded, NDArray[np.int64]]:
        """Return the ids of `texts` by the reference route, and where in its text each id lies.

        The places are (ids, 2): the first character, and the one past the last. Raises
        SeqloomError for a tokenizer written in Python, since those give no places.
        """
        return self._route(parse_specials).encode_with_offsets(texts)

    def _route(self, parse_specials: bool) -> Any:
        if parse_specials not in self._routes:
            tokenizer, options = self.tokenizer, (self.spellings, parse_specials)
            if processor := sentencepiece_of(tokenizer):
                self._routes[parse_specials] = SentencePieceReference(processor, *options)
            elif hasattr(tokenizer, "backend_tokenizer"):
                self._routes[parse_specials] = FastReference(tokenizer.backend_tokenizer, *options)
            else:
                self._routes[parse_specials] = PythonReference(tokenizer, *options)
        return self._routes[parse_specials]
