"""Conversations, rendered by the model's own chat template as transformers renders them."""

from __future__ import annotations

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from spmd.errors import Error
from spmd.files import read_text
from spmd.train.data.records import COMPLETION, MAX_RECORD, MESSAGES, PROMPT, Record
from spmd.train.data.tokenizer_files import CHAT_TEMPLATE, MAX_TOKENIZER_BYTES, SETTINGS, TokenizerFiles, named_tokens
from spmd.train.defaults import hub_library

Message = Mapping[str, Any]
Span = tuple[int, int]
ASSISTANT = "assistant"
# A template comes with a model, and so from a stranger.
MAX_SECONDS, MAX_REPEATED = 10, 1 << 20
# Noncharacters, which no tokenizer sees. They mark a place in the text.
OPENS, CLOSES, STAND_IN = "\ufdd0", "\ufdd1", "\ufdd2"


def is_conversation(record: Record) -> bool:
    (name, x), *others = record.columns.items()
    return bool(others) or name == MESSAGES or (isinstance(x, list) and any(isinstance(item, dict) for item in x))


def messages_of(record: Record) -> tuple[list[Message], int]:
    """Its messages, and how many of them are only a prompt."""
    parts = []
    for name, x in record.columns.items():
        if isinstance(x, str) and len(record.columns) > 1:
            x = [{"role": "user" if name == PROMPT else ASSISTANT, "content": x}]
        if not isinstance(x, list) or not all(map(_is_message, x)):
            example = json.dumps([{"role": "user", "content": "..."}])
            raise Error(
                f"{record.at} has {json.dumps(x, default=str):.60} under {name!r}. Give messages like {example}."
            )
        parts.append(x)
    return [message for part in parts for message in part], len(parts[0]) * (COMPLETION in record.columns)


def _is_message(x: Any) -> bool:
    if not isinstance(x, dict) or not isinstance(x.get("role"), str):
        return False
    return isinstance(x.get("content"), str | list) or bool(x.get("tool_calls"))


def template_of(files: TokenizerFiles | None) -> ChatTemplate | None:
    if files is None:
        return None
    if os.path.lexists(path := files.path.with_name(CHAT_TEMPLATE)):
        return ChatTemplate(read_text(path, MAX_TOKENIZER_BYTES), named_tokens(files), str(path))
    text, origin = files.beside(SETTINGS).get("chat_template"), f"The chat template in {path.with_name(SETTINGS)}"
    if isinstance(text, list):
        text = next((x.get("template") for x in text if isinstance(x, dict) and x.get("name") == "default"), text)
    if not isinstance(text, str | None):
        raise Error(f"{origin} is no text, and no list with one named 'default'. Correct it.")
    return ChatTemplate(text, named_tokens(files), origin) if text else None


class ChatTemplate:
    """`tokens` are the special ones by their roles, such as `eos_token`."""

    def __init__(self, text: str, tokens: Mapping[str, str], origin: str) -> None:
        self._tokens, self._origin = tokens, origin
        with self._guarded(""):
            self._template = _sandbox().from_string(text)

    def prompt(self, text: str) -> str:
        """A user's message, up to where the assistant answers."""
        with self._guarded(" on --prompt"):
            return self._plain([{"role": "user", "content": text}], True)

    def spans(self, record: Record) -> tuple[str, Iterator[Span]]:
        """The whole text, and in order the parts of it that the assistant writes."""
        messages, given = messages_of(record)
        with self._guarded(where := f" on {record.at[:-1]}"):
            marked = self._rendered(messages, False)
            skipped = self._rendered(messages[:given], False).count(OPENS) if given and OPENS in marked else 0
        text = _unmarked(marked)

        def found() -> Iterator[Span]:
            for place in (n for n, x in enumerate(messages) if n >= given and x["role"] == ASSISTANT):
                with self._guarded(where):
                    span = self._answer(messages, place, text)
                yield span

        return text, iter([*_marked_spans(marked)][skipped:]) if OPENS in marked else found()

    def _answer(self, messages: Sequence[Message], place: int, text: str) -> Span:
        """What the message adds to the prompt before it."""
        before = self._plain(messages[:place], True) if place else None
        with_it = self._plain(messages[: place + 1], False)
        if before is not None and with_it.startswith(before) and text.startswith(with_it):
            return len(before), len(with_it)
        # Some templates write a turn differently once others follow it. Then it is where a change to it shows.
        changed = [*messages[:place], {"role": ASSISTANT, "content": STAND_IN}, *messages[place + 1 :]]
        other, closing = self._plain(changed, False), self._plain(changed[: place + 1], False).partition(STAND_IN)[2]
        start = len(before) if before and text.startswith(before) else _shared(text, other)
        rest = _shared(text[::-1], other[::-1])
        end = max(len(text) - rest, start)
        return start, end + _shared(text[end:], closing)

    def _plain(self, messages: Sequence[Message], prompts: bool) -> str:
        return _unmarked(self._rendered(messages, prompts))

    def _rendered(self, messages: Sequence[Message], prompts: bool) -> str:
        given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": prompts}
        parts, size = [], 0
        for part in self._template.generate(**given, **self._tokens):
            parts.append(part)
            if (size := size + len(part)) > 2 * MAX_RECORD:
                raise OverflowError(f"it writes over {2 * MAX_RECORD:,} characters")
        return "".join(parts)

    @contextmanager
    def _guarded(self, where: str) -> Iterator[None]:
        try:
            with _time_limit():
                yield
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Error(f"{self._origin} fails{where} ({cause:.300}). Correct the data or the template.") from None


def _shared(first: str, second: str) -> int:
    """The length of what both start with."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _unmarked(text: str) -> str:
    return text.replace(OPENS, "").replace(CLOSES, "")


def _marked_spans(marked: str) -> Iterator[Span]:
    before, *parts = marked.split(OPENS)
    place = len(before)
    for own, _, rest in (part.partition(CLOSES) for part in parts):
        yield place, place + len(own)
        place += len(own) + len(rest)


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: Any) -> NoReturn:
        raise TimeoutError(f"it runs for over {MAX_SECONDS} s")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _sandbox() -> Any:
    """With the tags, filters and functions that transformers offers a template."""
    sandbox, extensions, nodes = (hub_library(f"jinja2.{name}") for name in ("sandbox", "ext", "nodes"))

    class Generation(extensions.Extension):  # type: ignore[name-defined, misc]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.CallBlock(self.call_method("mark"), [], [], body)

        def mark(self, caller: Callable[[], str]) -> str:
            return f"{OPENS}{caller()}{CLOSES}"

    class Bounded(sandbox.ImmutableSandboxedEnvironment):  # type: ignore[name-defined, misc]
        intercepted_binops = frozenset({"*", "**"})

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            sizes = [len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right)]
            if sizes[0] * sizes[1] > MAX_REPEATED or (operator == "**" and sizes[1] > 64):
                raise OverflowError(f"a result of {operator} is too large")
            return super().call_binop(context, operator, left, right)

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(
        x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = Bounded(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    return environment
