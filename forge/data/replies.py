"""Read a model's reply as a chat message, and find the tokens that lead from it to the next one."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from forge.data.chat_template import ChatTemplate
from forge.data.messages import parse_cell, reasoning_of
from forge.data.prompts import Renderer
from forge.data.reply_formats import FORMATS, ReplyFormat
from forge.errors import ConfigError, DataError
from forge.types import Message
from forge.util.text import common_prefix, shorten

Tools = list[dict[str, Any]] | None

_NAME, _ID, _VALUE, _RESULT = "probe_tool", "call00001", "the-probe-value", "the-probe-result"
_QUESTION = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"value": {"type": "string", "description": "Any text."}}}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}}
]


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = _ID
    problem: str | None = None
    """Why the call can't be read."""


@dataclass
class Reply:
    content: str
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """The reply as chat templates expect it."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in extras.items() if v}


class ReplyParser:
    """Parses replies in the format in which the renderer's chat template writes a probe call."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._template = ChatTemplate(renderer.tokenizer, renderer.chat_template_kwargs)

    def parse(self, text: str, prompt_text: str, tools: Tools) -> Reply:
        """Split the reply to a prompt into its parts. Without `tools`, what looks like a call stays text."""
        return self._parse(self._format or FORMATS["json"], text, prompt_text, tools)

    def check_tools(self) -> None:
        """Raise ConfigError unless the model's calls can be read, and their results shown to it."""
        renderer = self.renderer.with_tools(_TOOLS)
        fix = "Use a model or a chat template that supports tools."
        result = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": _RESULT}
        try:
            written = self._probe
            conversation = renderer.text([_QUESTION, _probe_reply({"value": _VALUE}).message, result])
            if _VALUE not in conversation or _RESULT not in conversation:
                raise ConfigError(f"The chat template leaves out a tool call or its result. {fix}")
            self.after_reply([_QUESTION], _probe_reply({}), -1, [result], _TOOLS)
        except DataError as error:
            raise ConfigError(f"The chat template can't carry a tool call. {error} {fix}") from None
        is_unstated = self._template.writes_tools and not self._template.writes_tool_calls
        if is_unstated and "<tool_call>" not in renderer.text([_QUESTION]):
            raise ConfigError(f"The chat template offers tools, but never shows how one is called. {fix}")
        if not self._format:
            raise ConfigError(
                f"The chat template writes a tool call as {shorten(written)}, which Forge can't read. "
                "Give the tokenizer a `response_template` that does."
            )

    def call_opening(self, name: str | None) -> str:
        """The text with which a reply starts to call that tool or, with None, any."""
        opening, _, rest = self._probe.partition(_NAME)
        if name is None:
            return opening
        # The token after the name is left to the model, because it often spans the start of the arguments.
        separator = common_prefix(rest, self._written(_probe_reply({})).partition(_NAME)[2])
        return opening + name + separator.removesuffix(" {").removesuffix("<")

    def after_reply(
        self, history: list[Message], reply: Reply, last_token: int, following: list[Message], tools: Tools
    ) -> list[int]:
        """The ids between a reply to `history`, which ended in `last_token`, and the model's next one."""
        renderer = self.renderer.with_tools(tools)
        if not reply.calls:
            return renderer.after_turn(history, last_token, following)
        # Some templates show a result only after its call, so the calls stay, with a mark in the last one.
        *earlier, last = reply.calls
        stand_in = Reply("", calls=[*earlier, ToolCall(last.name, {"value": _VALUE}, last.id)])
        rest = renderer.text([*history, stand_in.message, *following]).partition(_VALUE)[2]
        closing = self._probe.partition(_VALUE)[2].replace(_ID, last.id)
        if not rest or not rest.startswith(closing):
            raise DataError(f"The chat template can't go on after {len(reply.calls)} tool call(s) in a turn.")
        return renderer.encode_after(last_token, rest.removeprefix(closing))

    @functools.cached_property
    def _probe(self) -> str:
        return self._written(_probe_reply({"value": _VALUE}))

    def _written(self, reply: Reply) -> str:
        """What the model would write to give a reply, without the token on which it stops."""
        [episode] = self.renderer.with_tools(_TOOLS).supervised([_QUESTION], [reply.message])
        return self.renderer.tokenizer.decode(episode.token_ids[:-1])

    @functools.cached_property
    def _format(self) -> ReplyFormat | None:
        """The first format, from the tokenizer's own on, that reads the probe call back."""
        own = getattr(self.renderer.tokenizer, "response_template", None)
        try:
            probe, prompt_text = self._probe, self.renderer.with_tools(_TOOLS).text([_QUESTION])
        except DataError:
            return None
        for candidate in [ReplyFormat(own, ""), *FORMATS.values()] if own else FORMATS.values():
            if self._parse(candidate, probe, prompt_text, _TOOLS).calls == [
                ToolCall(_NAME, {"value": _VALUE})
            ]:
                return candidate
        return None

    def _parse(self, format: ReplyFormat, text: str, prompt_text: str, tools: Tools) -> Reply:
        # Reasoning that the template doesn't know is text like any other.
        knows_reasoning = format.reasoning_marker in self._template.source
        if not tools and not knows_reasoning:
            return Reply(text)
        fields = {k: v for k, v in format.template["fields"].items() if tools or k != "tool_calls"}
        thought, closed, _ = text.partition("</think>")
        if closed and "<think>" not in thought and format.reasoning_marker == "think>":
            prompt_text = "<think>"  # the model left the opening tag out
        values_are_text = fields.get("tool_calls", {}).get("content") == "xml-inline"
        try:
            parsed = self.renderer.tokenizer.parse_response(
                text,
                format.template | {"fields": fields},
                prefix=prompt_text,
                tools=[_with_plain_types(tool, values_are_text) for tool in tools or ()],
            )
        except (ValueError, KeyError, RecursionError) as error:
            return Reply(text, calls=[ToolCall("unknown", problem=shorten(str(error)))] if tools else [])
        functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
        calls = [_read_call(each) for f in functions for each in (f if isinstance(f, list) and f else [f])]
        content, reasoning = parsed.get("content") or "", reasoning_of(parsed)
        if not knows_reasoning:
            thought = f"<think>{reasoning}</think>" if reasoning else ""
            return Reply((thought + content).strip() if calls else text, "", calls)
        return Reply(content if content == text else content.strip(), reasoning.strip(), calls)


def _probe_reply(arguments: dict[str, Any]) -> Reply:
    return Reply("", calls=[ToolCall(_NAME, arguments)])


def _read_call(function: Any) -> ToolCall:
    name = "unknown"
    try:
        function = _decoded(function)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError('expected {"name": ..., "arguments": {...}}')
        if not re.fullmatch(r"[\w.-]+", function["name"]):
            raise ValueError(f"{shorten(function['name'], 40)} is not the name of a tool")
        name = function["name"]
        arguments = _decoded(function.get("arguments") or function.get("parameters") or {})
        if isinstance(literals := function.get("literals"), dict):
            arguments = {key: parse_cell(value, key) for key, value in literals.items()}
        if not isinstance(arguments, dict):
            raise ValueError("the arguments should be an object")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # as a client will be sent them
    except (ValueError, TypeError, RecursionError) as error:
        return ToolCall(name, problem=str(error))
    return ToolCall(name, arguments)


def _decoded(value: Any) -> Any:
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _with_plain_types(tool: dict[str, Any], guess_untyped: bool) -> dict[str, Any]:
    """The tool with a `type` for each parameter, by which the parser casts. It doesn't follow references."""
    function = tool.get("function", tool)
    parameters = function.get("parameters") or {}

    def typed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return parameters.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2])
        if isinstance(schema.get("anyOf"), list):
            return {"anyOf": [typed(choice) for choice in schema["anyOf"]]}
        is_untyped = guess_untyped and not schema.keys() & {"type", "oneOf", "enum"}
        return {"type": ["integer", "number", "boolean", "null", "object", "array"]} if is_untyped else schema

    properties = {name: typed(schema) for name, schema in (parameters.get("properties") or {}).items()}
    return {"name": function.get("name"), "parameters": {"properties": properties}}
