"""One template's way from a saved chat to its text and the spans of its replies."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from seqloom.text.chat_dialect import SYSTEM_ROLES, Dialect
from seqloom.text.chat_layout import THINKING_TAGS, Layout
from seqloom.text.chat_replies import find_replies
from seqloom.text.chat_template import ChatTemplate, Turn
from seqloom.text.chat_turns import BadChat, read_turns
from seqloom.text.shield import Shield
from seqloom.text.spans import Span
from seqloom.text.specials import any_of

_SAID = ("content", "reasoning_content", "thinking", "reasoning")


class Rendered(NamedTuple):
    """A chat's text. If `is_shielded`, it has breaks that only a ShieldedEncoder takes out."""

    text: str
    replies: list[Span]
    is_shielded: bool = False


class ChatRenderer:
    """Renders chats so that nothing in them passes for the template's own text.

    No turn may yield one of `specials`. The `tags` are the template's other added tokens, such as
    <think> and <tool_call>: the system and the assistant may write those that frame no turn.
    """

    def __init__(
        self, template: ChatTemplate, added: set[str], specials: set[str], tags: set[str]
    ) -> None:
        self._template, self._dialect = template, Dialect(template)
        self._layout = Layout(self._dialect, added)
        delimiters = self._layout.delimiters()
        self._strict = Shield(specials | tags | delimiters)
        framing = specials | (tags & self._layout.framing())
        self._lenient = Shield(framing.difference(THINKING_TAGS) | delimiters)
        # One search of a chat's JSON finds out whether any of its strings needs a shield.
        as_json = (orjson.dumps(text).decode()[1:-1] for text in self._strict.spellings)
        self._suspect = re.compile((any_of(as_json) or "(?!)").encode())
        self._ignores_tools = not self._dialect.shows_tools

    def render(self, chat: list[Any], system: Any, variables: Mapping[str, Any]) -> Rendered:
        """Return a chat's text and replies, or raise BadChat."""
        turns = [self._unsplit(turn) for turn in read_turns(chat, system, self._dialect)]
        if self._ignores_tools and "tools" in variables:
            self._ignores_tools = False
            warnings.warn(
                "The chat template does not show the model a chat's tools. To train on their "
                "definitions, pass a chat_template= that does, or put them in the system turn.",
                stacklevel=2,
            )
        try:
            is_shielded = bool(self._suspect.search(orjson.dumps((turns, variables))))
        except orjson.JSONEncodeError:  # a huge number, say; the careful way takes any value
            is_shielded = True
        try:
            if is_shielded:
                turns, variables = list(map(self._shielded, turns)), self._strict(variables)
            text = self._template.render(turns, **variables)
        except Exception as error:
            roles = ", ".join(turn["role"] for turn in turns[:12]) + ", ..." * (len(turns) > 12)
            raise BadChat(f"the template refuses the turns ({roles}): {error!s:.300}") from None
        replies = find_replies(self._layout, turns, text, 1 + len(chat) - len(turns))
        if not replies:
            roles = ", ".join(dict.fromkeys(turn["role"] for turn in turns))
            raise BadChat(f"the chat has no assistant turn to train on, among turns of {roles}")
        return Rendered(text, replies, is_shielded)

    def _shielded(self, turn: Turn) -> Turn:
        is_trusted = turn["role"] == "assistant" or turn["role"] in SYSTEM_ROLES
        return {
            key: self._lenient(value) if is_trusted and key in _SAID else self._strict(value)
            for key, value in turn.items()
        }

    def _unsplit(self, turn: Turn) -> Turn:
        """Join a turn's parts if a spelling lies across two, where no shield would see it."""
        if type(parts := turn.get("content")) is not list or len(parts) < 2:
            return turn
        texts, find = [part["text"] for part in parts], self._strict.pattern.findall
        if len(find("".join(map(str.strip, texts)))) <= sum(len(find(text)) for text in texts):
            return turn
        return turn | {"content": [{"type": "text", "text": "".join(texts)}]}
