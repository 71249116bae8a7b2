"""Turn prompts, and what is said between a model's turns, into token ids."""

import copy
import json
from typing import Any

from forge.errors import DataError
from forge.types import Message

_PLACEHOLDER = "0b5e55ed-the-sampled-turn"
_TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{schemas}\n"
    'To call one, reply with <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
)


class Renderer:
    """Applies a tokenizer's chat template, or plain text for a base model that has none."""

    def __init__(
        self,
        tokenizer: Any,
        system_prompt: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.system_prompt = system_prompt
        self.chat_template_kwargs = chat_template_kwargs or {}
        self.tools = tools or None
        self._has_template = bool(tokenizer.chat_template)
        self._knows_tools = self._has_template and "tools" in str(tokenizer.chat_template)
        # A chat template is in charge of BOS. Without one, do what the tokenizer would.
        adds_bos = not self._has_template and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos = [tokenizer.bos_token_id] if adds_bos else []

    def render(self, prompt: str | list[Message]) -> list[int]:
        """The ids that the model is given, up to where its reply starts."""
        ids = self._bos + self._encode(self.text(prompt))
        while len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.bos_token_id:
            del ids[0]
        return ids

    def text(self, prompt: str | list[Message]) -> str:
        """The same as text."""
        messages = self._complete(
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if not self._has_template:
            text = "\n\n".join(message["content"] for message in messages)
            is_dialogue = any(message["role"] == "assistant" for message in messages)
            return text + "\n\n" if is_dialogue else text
        arguments = {"add_generation_prompt": True, **self.chat_template_kwargs, "tokenize": False}
        try:
            tools = self.tools if self._knows_tools else None
            return self.tokenizer.apply_chat_template(messages, tools=tools, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(message["role"] for message in messages)
            raise DataError(f"The model's chat template refuses these messages ({roles}): {error}") from None

    def after_turn(self, history: list[Message], last_token: int, observation: list[Message]) -> list[int]:
        """The ids between the model's reply to `history`, which ended in `last_token`, and its next one.

        The reply itself is replaced by a placeholder, because templates rewrite earlier turns (dropping
        `<think>` blocks, say), and comparing two renderings would then cut in the wrong place.
        """
        text = self.text([*history, {"role": "assistant", "content": _PLACEHOLDER}, *observation])
        _, found, rest = text.partition(_PLACEHOLDER)
        if not found:
            raise DataError(
                "The model's chat template drops earlier replies, so it can't hold a conversation."
            )
        ids = self._encode(rest)
        if last_token in ids[:2] and last_token in self.tokenizer.added_tokens_decoder:
            return ids[ids.index(last_token) + 1 :]  # the model closed its turn itself
        return ids

    def with_tools(self, tools: list[dict[str, Any]] | None) -> "Renderer":
        renderer = copy.copy(self)
        renderer.tools = tools or self.tools
        return renderer

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _complete(self, messages: list[Message]) -> list[Message]:
        """Add the system prompt, and spell tools out for a template that knows nothing of them."""
        has_system = messages[0]["role"] == "system"
        system = messages[0]["content"] if has_system else self.system_prompt
        turns = messages[1:] if has_system else messages
        if self.tools and not self._knows_tools:
            instructions = _TOOL_INSTRUCTIONS.format(schemas="\n".join(map(json.dumps, self.tools)))
            system = f"{system}\n\n{instructions}" if system else instructions
        if not self._knows_tools:
            turns = _tools_as_user(turns)
        return [{"role": "system", "content": system}, *turns] if system else turns


def _tools_as_user(messages: list[Message]) -> list[Message]:
    """Results that follow each other share one turn, because many templates insist that roles alternate."""
    turns: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            turns.append(message)
            continue
        result = f"<tool_response>{message['content']}</tool_response>"
        if previous.get("role") == "tool":
            result = f"{turns.pop()['content']}\n{result}"
        turns.append({"role": "user", "content": result})
    return turns
