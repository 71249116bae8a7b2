"""Read chat messages and tool schemas, in OpenAI's or ShareGPT's spelling, as chat templates expect them."""

import ast
import json
import re
from typing import Any

from forge.data.columns import TOO_DEEP, check_depth
from forge.errors import DataError
from forge.types import Message
from forge.util.text import shorten

SYSTEM_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each family of templates reads another

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_OTHER_ROLES = {
    **dict.fromkeys(("model", "bot", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def as_messages(turns: str | list[Message], role: str = "user") -> list[Message]:
    """Messages as they are, or text as one message of `role`."""
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def reasoning_of(message: Message) -> str:
    """A message's reasoning, under whichever key it has it."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def holds_messages(value: Any) -> bool:
    """Whether a cell is a message or a list of them, also when it is written out as text."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    key_sets = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(first, dict) and any(first.keys() >= keys for keys in key_sets)


def parse_cell(value: Any, column: str) -> Any:
    """The list or object in a table's cell, which is JSON, or Python's repr when pandas wrote it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except RecursionError:
            raise DataError(TOO_DEEP) from None
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
        check_depth(parsed)
        return parsed
    raise DataError(f"'{column}' looks like a list or an object, but is not valid JSON: {shorten(value)}")


def as_list(value: Any, column: str) -> list[Any]:
    """A cell's messages or tools, even if it holds just one, or holds them as text."""
    value = parse_cell(value, column)
    return list(value) if isinstance(value, list | tuple) else [value]


def basic_message(message: Any, column: str) -> Message:
    """A message with a role and text content, and no other change.

    Fingerprints and splits hash this form, so checkpoints depend on its staying as it is.
    """
    if isinstance(message, dict):
        if message.keys() >= {"from", "value"}:
            message = {"role": message["from"], "content": message["value"]}
        role = message.get("role")
        if isinstance(role, str) and (content := _content(message, role, column)) is not None:
            role = role.strip().lower()
            # Parquet gives every message the keys of all the others, as nulls.
            rest = {key: value for key, value in message.items() if value is not None}
            return rest | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    raise DataError(
        f"each message in '{column}' needs a role and text content, but one is {shorten(message)}."
    )


def read_messages(value: Any, column: str) -> list[Message]:
    """A cell's messages, with the usual roles, and with each tool call's arguments as an object."""
    return [_message(message, column) for message in as_list(value, column)]


def read_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    """A cell's tool schemas in OpenAI's form, or None if it holds something else, such as their names."""
    if isinstance(value, str) and not re.match(r"\s*\[?\s*\{", value):
        return None
    tools = as_list(value, column)
    functions = [tool.get("function") or tool if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        return None
    return [
        tool if tool.get("function") else {"type": "function", "function": _without(tool, "type")}
        for tool in tools
    ]


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding: it gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _content(message: Message, role: str, column: str) -> str | None:
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(map(_is_text, parts)):
        return "".join(part["text"] for part in parts)
    is_result = "tool" in (role, _OTHER_ROLES.get(role))
    if is_result and isinstance(content, list | dict) and not any(map(_is_media, parts)):
        return json.dumps(content, ensure_ascii=False, default=str)
    for part in parts:
        if isinstance(part, dict) and part.get("type") not in _TEXT_PARTS:
            raise DataError(
                f"a message in '{column}' has a part of type {shorten(part['type'])}, "
                "but Forge trains on text only."
            )
    if content is None:
        return "" if message.get("tool_calls") or message.get("function_call") else None
    return str(content) if type(content) in (str, int, float) else None


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and not _is_media(part)


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and bool(re.search("image|audio|video", str(part.get("type"))))


def _message(original: Any, column: str) -> Message:
    message = basic_message(original, column)
    if original.keys() >= {"from", "value"}:
        message = without_nulls(_without(original, "from", "value")) | message
    for key in ("image", "images", "audio", "audios", "video", "videos"):
        if message.get(key):
            raise DataError(f"a message in '{column}' has '{key}', but Forge trains on text only.")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if message["role"] == "function_call":
        calls, message["content"] = message["content"], ""
    message["role"] = _OTHER_ROLES.get(message["role"], message["role"])
    if calls and (calls := as_list(calls, column)):
        message["tool_calls"] = [_tool_call(call, column) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise DataError(
            f"a message in '{column}' has the weight {shorten(message['weight'])}. "
            "It may be 1, or 0 for a turn that isn't trained."
        )
    return message


def _tool_call(call: Any, column: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"each tool call in '{column}' needs a name, but one is {shorten(call)}.")
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    if not isinstance(arguments := parse_cell(arguments, "arguments"), dict):
        raise DataError(f"a tool call's arguments should be a JSON object, not {shorten(arguments)}.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _without(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
