"""How model families write reasoning and tool calls, as response templates for transformers' parser."""

from typing import Any, NamedTuple


class ReplyFormat(NamedTuple):
    template: dict[str, Any]
    reasoning_marker: str
    """A chat template that holds this text tells reasoning from the answer."""


def _format(
    calls: dict[str, Any], reasoning: dict[str, Any] | None = None, marker: str = "think>", **content: Any
) -> ReplyFormat:
    text = {"repeats": True, "join": "", "content_args": {"strip": False}}
    fields = {
        "reasoning_content": text | (reasoning or {"open_pattern": r"\A\s*<think>", "close": "</think>"}),
        "tool_calls": {"repeats": True} | calls,
        "content": text | content,
    }
    # Of the prompt, only a <think> that it leaves open belongs to the reply.
    return ReplyFormat({"start_anchor_pattern": r"\A(?>.*?(?=(?:<think>\s*)?\Z))", "fields": fields}, marker)


def _json(**dialect: Any) -> dict[str, Any]:
    """What isn't JSON stays text, so that it spoils only its own call."""
    return {"content": "json", "content_args": {"allow_non_json": True, **dialect}}


def _pairs(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


_WHOLE = {"transform": {"function": "{content}"}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
# A string or bracket that is never closed runs to the end, where going back would take very long.
_STRING = r"""["](?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?"""
_BRACKETS = rf"""(?P<brackets>[\[{{](?:{_STRING}|(?&brackets)|[^\]}}])*+[\]}}]?)"""
_UNTAGGED_CALL = (
    r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type": "function",\s*)?"name".*"(?:parameters|arguments)")'
)
_MISTRAL_REASONING = {"open": "[THINK]", "close": "[/THINK]"}

FORMATS = {
    # <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>, which Llama 3 writes without the tags
    "json": _format(
        {
            "open_pattern": f"<tool_call>|{_UNTAGGED_CALL}",
            "close": ["</tool_call>", "<|eot_id|>", "<|eom_id|>"],
        }
        | _json()
        | _WHOLE
    ),
    # <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    "qwen-xml": _format(
        {"open_pattern": r"<tool_call>\s*(?:<function=)?(?P<name>[^>\s]*)", "close": "</tool_call>"}
        | _pairs(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|</function>\s*\Z|\Z)")
        | _NAMED
    ),
    # <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    "glm": _format(
        {"open_pattern": r"<tool_call>\s*(?P<name>[^<\s]*)", "close": "</tool_call>"}
        | _pairs(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>")
        | _NAMED
    ),
    # <function_calls>add(a=1)</function_calls>, a call to a line
    "pythonic": _format(
        {
            "open_pattern": r"(?:<function_calls>|\G(?<=\))\n)\s*(?P<name>[^(<\s]*)\(?",
            "close_pattern": r"\)?\s*</function_calls>|\)\s*\Z|\)(?=\n)",
            "transform": {"function": {"name": "{name}", "literals": "{content}"}},
        }
        | _pairs(rf"(?:(?P<key>[\w-]+)\s*=\s*)?(?P<value>(?=\S)(?:{_STRING}|{_BRACKETS}|[^,])++)")
    ),
    # <|tool_call>call:add{a:1,unit:<|"|>cm<|"|>}<tool_call|>
    "gemma": _format(
        {"open_pattern": r"<\|tool_call>(?:call:)?(?P<name>[^{<]*)", "close": "<tool_call|>"}
        | _json(unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']])
        | _NAMED,
        reasoning={"open": "<|channel>thought", "close": "<channel|>"},
        marker="<|channel>",
    ),
    # <|channel|>commentary to=functions.add<|message|>{"a": 1}<|call|>; the recipient may also come first
    "harmony": _format(
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^<\s]+)[^{]*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
        }
        | _json()
        | _NAMED,
        reasoning={"open_pattern": r"<\|channel\|>(?:analysis|commentary)<\|message\|>", "close": "<|end|>"},
        marker="<|channel|>",
        close_pattern=r"<\|start\|>assistant|<\|channel\|>final[^{]{0,24}?<\|message\|>|<\|(?:end|return)\|>",
    ),
    # [TOOL_CALLS]add[ARGS]{"a": 1}
    "mistral": _format(
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
        }
        | _json()
        | _NAMED,
        _MISTRAL_REASONING,
        marker="[THINK]",
    ),
    # [TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]
    "mistral-list": _format(
        {"open": "[TOOL_CALLS]", "close": "</s>"} | _json() | _WHOLE, _MISTRAL_REASONING, marker="[THINK]"
    ),
}

REASONING_TAGS = ("<think>", "</think>", "<|channel>thought", "<channel|>")
"""Templates write these, with nothing between them, in some turns and not in others."""
