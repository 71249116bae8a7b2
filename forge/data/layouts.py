"""Read a record as a prompt with its target, as a conversation to imitate, or as a pair to compare."""

import re
from typing import Any, Literal

from forge.data.columns import (
    ANSWER_FIELDS,
    CHOSEN_FIELDS,
    CONVERSATION_FIELDS,
    PROMPT_FIELDS,
    REJECTED_FIELDS,
    REPLY_FIELDS,
    Record,
    as_text,
    find_column,
    is_empty,
    list_columns,
    lookup,
    normalize,
)
from forge.data.config import DatasetConfig
from forge.data.messages import (
    SYSTEM_ROLES,
    as_list,
    as_messages,
    basic_message,
    holds_messages,
    parse_cell,
    read_messages,
    read_tools,
    without_nulls,
)
from forge.data.prompt_template import PromptTemplate
from forge.errors import DataError
from forge.types import Message, Row
from forge.util.text import common_prefix, shorten

RowLayout = Literal["prompt", "conversation", "pair"]
Turns = str | list[Message]

_MEDIA_COLUMN = re.compile(r"(image|img|picture|photo|audio|video)s?(url|path|file|data|bytes|base64)?s?\d*")
_MEDIA_FILE = re.compile(
    r"^(https?|data):|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|mov|avi)\b", re.I
)
_EXTRAS = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}


class Fields:
    """Which of a dataset's columns hold what. Its first record decides, except for the optional ones."""

    def __init__(self, record: Record, config: DatasetConfig, layout: RowLayout, from_arrow: bool) -> None:
        self.layout = layout
        self.notes: dict[str, None] = {}
        """What the user should be told of how the rows were read."""
        self._config, self._from_arrow = config, from_arrow
        self.template = PromptTemplate(config.prompt_template, record) if config.prompt_template else None
        if re.search(r"\\n(?![a-z])", config.prompt_template or ""):
            self.notes[
                "prompt_template holds a backslash and an n. For a new line, put the text in double quotes."
            ] = None
        self.chosen, self.rejected = find_column(record, CHOSEN_FIELDS), find_column(record, REJECTED_FIELDS)
        if layout == "pair" and not (self.chosen and self.rejected):
            raise DataError(f"a pair needs the columns 'chosen' and 'rejected'. {list_columns(record)}")
        self.prompt = None if self.template else self._find_prompt(record)
        self._in_prompt = self.template.columns if self.template else [self.prompt]
        self.answer = self.find_answer(record)
        self.reply: str | None = None
        """The column with the assistant's turn, where the messages don't end with one."""
        if layout == "conversation":
            named = None if config.answer_field else find_column(self._others(record), REPLY_FIELDS)
            self.reply = named or self.answer
        self.turns = self.prompt
        """The column that the prompt is read from. SFT prefers a whole conversation to its first question."""
        if layout == "conversation" and self.prompt and not (config.prompt_field or config.answer_field):
            whole = find_column(record, CONVERSATION_FIELDS)
            self.turns = whole if whole and holds_messages(record[whole]) else self.prompt
        self._is_alpaca = not config.prompt_field and normalize(self.prompt or "") == "instruction"
        self._first_input = find_column(record, ["input"]) if self._is_alpaca else None
        self._extras: dict[str, dict[str, None]] = {name: {} for name in (*_EXTRAS, "input", "media")}
        self.used = {*self._in_prompt, self.turns, self.answer, self.reply}
        if layout == "pair" or not (self.prompt or self.template):
            self.used |= {self.chosen, self.rejected}

    def find_answer(self, record: Record) -> str | None:
        """The record's column for the target."""
        if (field := self._config.answer_field) is None:
            return find_column(self._others(record), ANSWER_FIELDS)
        answer = find_column(record, [field]) if field else None
        if field and not answer:
            raise DataError(f"answer_field is '{field}', but there is no such column. {list_columns(record)}")
        return answer

    def add_columns(self, record: Record) -> None:
        """Note the optional columns that a record brings."""
        wanted = _EXTRAS | ({"input": ("input",)} if self._is_alpaca else {})
        for name in self._others(record).keys() - {self.answer}:
            for extra, fields in wanted.items():
                if normalize(name) in map(normalize, fields):
                    self._extras[extra][name] = None
                    self.used.add(name)
            if _MEDIA_COLUMN.fullmatch(normalize(name)):
                self._extras["media"][name] = None

    def identity(self, record: Record) -> tuple[Turns, Any]:
        """The prompt and target that a row is known by, which are the same in every layout.

        Fingerprints and splits hash them, so checkpoints depend on their staying as they are.
        """
        prompt = self._own_turns(record, self.prompt, basic=True)
        if isinstance(prompt, str) and self._first_input and (context := lookup(record, self._first_input)):
            prompt = f"{prompt}\n\n{context}"
        prompt, ending = _split_ending(prompt)
        return prompt, self._target(record, ending)

    def read(self, record: Record, index: int, source: str) -> Row:
        """The record as a row."""
        columns = record
        if self._from_arrow:
            record = {name: without_nulls(value) for name, value in record.items()}
        self._refuse_media(record)
        turns = self._own_turns(record, self.turns)
        if isinstance(turns, str) and (column := self._extra(record, "input")):
            turns = f"{turns}\n\n{record[column]}"
        prompt, ending = _split_ending(turns)
        target, reply, rejected = self._target(columns, ending), None, None
        if self.layout == "conversation":
            prompt, reply = self._conversation(record, prompt, ending)
        elif self.layout == "pair":
            prompt, reply, rejected = self._pair(record, prompt, ending)
        prompt = self._with_context(record, prompt)
        if isinstance(prompt, list) and all(turn["role"] in SYSTEM_ROLES for turn in prompt):
            raise DataError(f"'{self.turns or self.chosen}' has no message from the user.")
        return Row(index, prompt, target, columns, source, self._tools(record), reply, rejected)

    def _others(self, record: Record) -> Record:
        return {name: value for name, value in record.items() if name not in self._in_prompt}

    def _find_prompt(self, record: Record) -> str | None:
        field = self._config.prompt_field
        prompt = find_column(record, [field] if field else PROMPT_FIELDS)
        if not prompt and field:
            raise DataError(f"prompt_field is '{field}', but there is no such column. {list_columns(record)}")
        if not prompt and not (self.chosen and self.rejected):
            raise DataError(
                f"no column looks like the prompt. {list_columns(record)} "
                "Call one 'prompt', or set prompt_field or prompt_template."
            )
        return prompt

    def _own_turns(self, record: Record, column: str | None, basic: bool = False) -> Turns:
        """The text or messages of the prompt's column, or of whatever stands in for one."""
        if self.template:
            return self.template.fill(record)
        if not column:
            return _shared_start(*self._sides(record))
        value = _required(record, column)
        if isinstance(value, dict) and value.get("messages"):  # a request to OpenAI's API
            value = value["messages"]
        if isinstance(value, list) or holds_messages(value):
            if basic:
                return [basic_message(message, column) for message in as_list(value, column)]
            return read_messages(value, column)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise DataError(f"'{column}' should be text or a list of chat messages, not {shorten(value)}.")
        return str(value)

    def _target(self, record: Record, ending: list[Message]) -> Any:
        if self.answer and not is_empty(answer := lookup(record, self.answer)):
            return answer
        if self.answer and not ending:
            raise DataError(
                f"'{self.answer}' is empty or missing. Fill it in or remove the row; "
                "if your rewards need no answer, set answer_field to ''."
            )
        return ending[-1]["content"] if ending else None

    def _conversation(
        self, record: Record, prompt: Turns, reply: list[Message]
    ) -> tuple[Turns, list[Message]]:
        """The turns before the assistant's last ones, and the rest."""
        if not reply and self.reply:
            turns = _as_turns(_required(record, self.reply), self.reply)
            whole = _continued(prompt, turns, self.reply)
            prompt, reply = (prompt, as_messages(turns, "assistant")) if _is_reply(turns) else (whole, [])
        roles = [turn["role"] for turn in as_messages(prompt)]
        if not reply and "assistant" in roles and isinstance(prompt, list):
            end = len(roles) - roles[::-1].index("assistant")
            unanswered = prompt[end:]
            prompt, answered = _split_ending(prompt[:end])
            reply = answered + unanswered
        if not reply:
            raise DataError(
                "there is no assistant turn to train on. End the messages with one, add a 'completion' "
                f"column, or set answer_field. {list_columns(record)}"
            )
        _refuse_empty(reply)
        if record.get("label") is False and self.reply != "label":
            self.notes[
                "Rows whose 'label' is false are trained like the others. Remove them if they are bad."
            ] = None
        if not any(t["role"] == "assistant" and t.get("weight", 1) for t in as_messages(prompt) + reply):
            raise DataError("every assistant turn has the weight 0, so there is nothing to train on.")
        return prompt, reply

    def _sides(self, record: Record) -> tuple[Turns, Turns]:
        assert self.chosen and self.rejected
        chosen = _as_turns(_required(record, self.chosen), self.chosen)
        rejected = _as_turns(_required(record, self.rejected), self.rejected)
        if self.layout == "pair" and chosen == rejected:
            raise DataError(f"'{self.chosen}' and '{self.rejected}' are equal. Remove the row.")
        return chosen, rejected

    def _pair(
        self, record: Record, prompt: Turns, ending: list[Message]
    ) -> tuple[Turns, list[Message], list[Message]]:
        """The turns that both sides follow, and then each side."""
        sides = self._sides(record)
        if not (self.prompt or self.template):
            if isinstance(prompt, str) and self._config.chat_template:
                self.notes[
                    "There is no prompt column, so the text that both sides start with is the user's turn. "
                    "To train on the texts as they are, set `chat_template: false`."
                ] = None
            chosen, rejected = (as_messages(side[len(prompt) :], "assistant") for side in sides)
        elif all(map(_is_reply, sides)):
            chosen, rejected = (as_messages(side, "assistant") for side in sides)
        else:
            wholes = _continued(prompt, sides[0], self.chosen), _continued(prompt, sides[1], self.rejected)
            prompt = _shared_start(*wholes)
            chosen, rejected = (whole[len(prompt) :] for whole in wholes)
        if ending and ending not in (chosen, rejected):
            raise DataError(f"'{self.prompt}' ends with an assistant turn that is neither side of the pair.")
        for side in (chosen, rejected):
            if not side or side[0]["role"] != "assistant":
                raise DataError("after the prompt that they share, both sides need a turn of the assistant.")
            if not side[0].get("weight", 1):
                raise DataError("a side of the pair has the weight 0, so there is nothing to compare.")
            _refuse_empty(side)
        if chosen == rejected:
            raise DataError(f"'{self.chosen}' and '{self.rejected}' are equal. Remove the row.")
        return prompt, chosen, rejected

    def _extra(self, record: Record, extra: str) -> str | None:
        """The column that holds an optional part of this record, unless it is empty."""
        filled = [name for name in self._extras[extra] if _is_filled(record.get(name))]
        if len(filled) > 1:
            raise DataError(f"the columns {shorten(sorted(filled))} could each be '{extra}'. Rename one.")
        return filled[0] if filled else None

    def _with_context(self, record: Record, prompt: Turns) -> Turns:
        """The prompt, after the record's system message and history."""
        system, history = self._extra(record, "system"), self._history(record)
        if system and not isinstance(record[system], str):
            self.notes[f"'{system}' is not text, so it isn't taken for a system prompt."] = None
            system = None
        if not system and not history:
            return prompt
        turns = as_messages(prompt)
        start = 1 if turns and turns[0]["role"] == "system" else 0
        turns = [*turns[:start], *history, *turns[start:]]
        if system:
            text = record[system]
            if turns and turns[0]["role"] == "system" and (own := turns.pop(0)["content"]) != text:
                text = f"{text}\n\n{own}"
            turns.insert(0, {"role": "system", "content": text})
        return turns

    def _history(self, record: Record) -> list[Message]:
        if not (column := self._extra(record, "history")):
            return []
        value = record[column]
        if holds_messages(value):
            return read_messages(value, column)
        is_text = isinstance(value, str) and not re.match(r"\s*\[\s*[\[(]", value)
        pairs = [value] if is_text else as_list(value, column)
        if all(isinstance(pair, list | tuple) and list(map(type, pair)) == [str, str] for pair in pairs):
            roles = ("user", "assistant")
            return [
                {"role": r, "content": text} for pair in pairs for r, text in zip(roles, pair, strict=True)
            ]
        self.notes[
            f"'{column}' holds neither chat messages nor [question, answer] pairs, so the model doesn't "
            "see it. To show it, use prompt_template."
        ] = None
        return []

    def _tools(self, record: Record) -> list[dict[str, Any]] | None:
        column = self._extra(record, "tools")
        if not column and self.prompt and lookup(lookup(record, self.prompt), "tools"):
            column = f"{self.prompt}.tools"
        tools = read_tools(lookup(record, column), column) if column else None
        if column and not tools:
            self.notes[f"'{column}' holds no JSON schemas of tools, so the model doesn't see it."] = None
        return tools

    def _refuse_media(self, record: Record) -> None:
        for name in self._extras["media"]:
            value = record.get(name)
            # Text under a name such as `image` may be something else, such as a container's name.
            is_word = isinstance(value, str) and not name.endswith("s") and not _MEDIA_FILE.search(value)
            if _is_filled(value) and not is_word:
                raise DataError(f"the row has '{name}', but Forge trains on text only. Remove that column.")


def _is_filled(value: Any) -> bool:
    return not is_empty(value) and value not in ([], {}, "[]", "{}", "null")


def _required(record: Record, column: str) -> Any:
    if is_empty(value := lookup(record, column)) or value == []:
        raise DataError(f"'{column}' is empty or missing. Fill it in or remove the row.")
    return value


def _as_turns(value: Any, column: str) -> Turns:
    """An answer's messages or text. The model learns to write a list or an object as JSON."""
    if holds_messages(value) and holds_messages(parse_cell(value, column)):
        return read_messages(value, column)
    return as_text(value)


def _is_reply(turns: Turns) -> bool:
    return isinstance(turns, str) or turns[0]["role"] == "assistant"


def _continued(prompt: Turns, turns: Turns, column: str | None) -> list[Message]:
    """The whole conversation of a prompt and an answer, whose messages may repeat the prompt."""
    opening = as_messages(prompt)
    if isinstance(turns, str) or _is_reply(turns):
        return opening + as_messages(turns, "assistant")
    if not {turn["content"].strip() for turn in opening} <= {turn["content"].strip() for turn in turns}:
        raise DataError(f"'{column}' should start with the assistant's turn, or repeat the whole prompt.")
    return turns


def _split_ending(turns: Turns) -> tuple[Turns, list[Message]]:
    """A conversation without the assistant turns that it ends with, and those turns."""
    if isinstance(turns, str):
        return turns, []
    end = len(turns)
    while end and turns[end - 1]["role"] == "assistant":
        end -= 1
    return turns[:end], turns[end:]


def _shared_start(chosen: Turns, rejected: Turns) -> Turns:
    """The prompt of a pair that doesn't name one: the whole words or turns before its sides part."""
    shared: Turns = ""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = common_prefix(chosen, rejected)
        if " " in shared or "\n" in shared:
            shared = shared[: max(shared.rfind(" "), shared.rfind("\n"))].rstrip()
    elif isinstance(chosen, list) and isinstance(rejected, list):
        pairs = list(zip(chosen, rejected, strict=False))
        end = next((i for i, (one, other) in enumerate(pairs) if one != other), len(pairs))
        shared, _ = _split_ending(chosen[:end])
    if not shared:
        raise DataError("the chosen and the rejected side start differently, so the pair has no prompt.")
    return shared


def _refuse_empty(reply: list[Message]) -> None:
    turn = reply[0]
    if not turn["content"].strip() and not turn.get("tool_calls"):
        raise DataError("the assistant's turn is empty. Fill it in or remove the row.")
