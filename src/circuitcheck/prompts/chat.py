"""A conversation as the model's chat template writes it, and where its messages lie in that text."""

from bisect import bisect
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import BETWEEN_MESSAGES, Prompt

Span = tuple[int, int]
_STAND_IN = "\ue000"  # For private use, so no template holds it.


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._written = cache(self._write)

    def text(self, row: Prompt, text: str) -> str:
        """Up to where the assistant's next token goes. `text` is the row's prompt or its twin."""
        if not self._tokenizer.chat_template:
            raise PromptError(f"{row.place}: this is a chat, but the model's tokenizer has no chat template")
        if len(contents := text.split(BETWEEN_MESSAGES)) != len(row.speakers):
            raise PromptError(f"{row.place}: {len(contents)} messages for the speakers {', '.join(row.speakers)}")
        try:
            return self._written(row.speakers, tuple(contents))
        except (TemplateError, ValueError) as error:
            raise PromptError(f"{row.place}: the model's chat template refuses these messages ({error})") from None

    @cached_property
    def before_reply(self) -> str:
        """Some templates, such as Llama 2's, put a space there that is part of the reply's first token."""
        asked, begun = self._written(("user",), ("a",)), self._written(("user", "assistant"), ("a", "b"))
        return " " if begun == f"{asked} b" else ""

    def spans(self, row: Prompt, text: str, written: Sequence[Span]) -> list[Span]:
        """From characters of the template's text to those of `text`. The template's own words get none."""
        whole, contents = self.text(row, text), text.split(BETWEEN_MESSAGES)
        # A message could also occur in the template's own words, so those are passed over first.
        frame = self._written(row.speakers, (_STAND_IN,) * len(contents)).split(_STAND_IN)
        begins = accumulate((len(content) + len(BETWEEN_MESSAGES) for content in contents), initial=0)
        theirs, ours, at = [0], [(0, 0)], 0
        for words, content, begin in zip(frame, contents, begins, strict=False):
            before = whole.find(words.strip(), at)
            at = whole.find(content.strip(), before + len(words.strip()))
            if min(before, at) < 0 or len(frame) != len(contents) + 1:
                raise PromptError(
                    f"{row.place}: the model's chat template rewrites a message, so roles cannot be found"
                )
            theirs.append(at)
            ours.append((begin + len(content) - len(content.lstrip()), len(content.strip())))
            at += len(content.strip())

        def place(character: int) -> int:
            message = bisect(theirs, character) - 1
            begin, length = ours[message]
            return begin + min(character - theirs[message], length)

        return [(place(start), place(end)) for start, end in written]

    def _write(self, speakers: tuple[str, ...], contents: tuple[str, ...]) -> str:
        messages = [{"role": speaker, "content": content} for speaker, content in zip(speakers, contents, strict=True)]
        is_begun = speakers[-1] == "assistant"
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not is_begun, continue_final_message=is_begun
        )
