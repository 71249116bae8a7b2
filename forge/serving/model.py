"""Answer a request: render its prompt, sample, and read the replies."""

import functools
import json
import secrets
import string
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from forge.data.chat_template import ChatTemplate
from forge.data.prompts import Renderer
from forge.data.replies import Reply, ReplyParser, ToolCall
from forge.generation.config import SamplingParams
from forge.serving.requests import ApiError, ApiRequest, ChatRequest, TextRequest, readable_arguments
from forge.types import Completion

Generate = Callable[[list[int], dict[str, Any]], Awaitable[list[Completion]]]
"""Takes a prompt's ids and sampling parameters."""

_RESERVED_VARIABLES = (
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "messages",
    "tools",
)


@dataclass(eq=False)
class Choice:
    """One of a request's `n` answers."""

    request: ApiRequest
    prompt_text: str
    """The prompt as the chat template writes it."""
    params: SamplingParams
    completion: Completion
    reply: Reply
    is_whole: bool = True
    """Whether the reply holds all that the model wrote."""
    malformed_calls: int = 0

    @property
    def finish_reason(self) -> str:
        stop_reason = self.completion.stop_reason
        return "tool_calls" if self.reply.calls and stop_reason == "stop" else stop_reason


class Model:
    """What answers the callers with one key."""

    def __init__(
        self, name: str, parser: ReplyParser, context: int, defaults: SamplingParams, generate: Generate
    ) -> None:
        self.name, self.tokenizer = name, parser.renderer.tokenizer
        self._parser, self._context, self._defaults, self._generate = parser, context, defaults, generate

    async def answer(self, request: ApiRequest, is_retry: bool = False) -> list[Choice]:
        """Sample a request's choices. Raises ApiError, ConfigError or DataError if it is at fault."""
        if isinstance(request, ChatRequest):
            return await self._chat(request)
        assert isinstance(request, TextRequest)
        return await self._complete(request)

    def note_refusal(self, refusal: ApiError) -> None:
        """Hear that a request with this model's key was at fault, even one that never reached `answer`."""

    async def _complete(self, request: TextRequest) -> list[Choice]:
        prompt = request.prompt
        ids = self._text_ids(prompt) if isinstance(prompt, str) else prompt
        params, completions = await self._sample(request, ids)
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return [Choice(request, text, params, each, Reply(each.text)) for each in completions]

    async def _chat(self, request: ChatRequest) -> list[Choice]:
        parser = _parser_for(self._parser, json.dumps(request.variables), bool(request.tools))
        prompt_text = parser.renderer.with_tools(request.tools).text(request.messages)
        ids = self._chat_ids(request, parser, prompt_text)
        name = request.callable_tools[0] if len(request.callable_tools) == 1 else None
        opening = parser.call_opening(name) if request.must_call else ""
        if ids and opening:
            ids = ids + self.tokenizer.encode(opening, add_special_tokens=False)
        params, completions = await self._sample(request, ids)

        choices = []
        for completion in completions:
            text, is_cut_off = opening + completion.text, completion.stop_reason == "length"
            reply = parser.parse(text, prompt_text, request.tools if request.callable_tools else None)
            choice = Choice(request, prompt_text, params, completion, reply)
            choice.malformed_calls = sum(bool(call.problem) for call in reply.calls)
            if request.must_call and (choice.malformed_calls or not reply.calls):
                called = name or (reply.calls[0].name if reply.calls else "unknown")
                choice.reply = Reply("", calls=[ToolCall(called, readable_arguments(completion.text))])
                choice.reply.calls[0].problem = "unreadable"
            elif choice.malformed_calls or (is_cut_off and reply.calls and not request.must_call):
                choice.reply = parser.parse(text, prompt_text, None)
            elif len(reply.calls) > 1 and not request.parallel_tool_calls:
                reply.calls, choice.is_whole = reply.calls[:1], False
            if params.stop and not choice.reply.calls:
                written = self.tokenizer.decode(completion.token_ids)
                choice.is_whole = not any(stop in written for stop in params.stop)
            for call in choice.reply.calls:
                call.id = _call_id()
            choices.append(choice)
        return choices

    def _chat_ids(self, request: ChatRequest, parser: ReplyParser, prompt_text: str) -> list[int] | None:
        """A conversation's ids, or None if they can't fit."""
        return parser.renderer.with_tools(request.tools).render_within(request.messages, self._context)

    def _text_ids(self, prompt: str) -> list[int] | None:
        return Renderer(self.tokenizer, chat_template=False).render_within(prompt, self._context)

    def _seed(self, request: ApiRequest, ids: list[int]) -> int | None:
        return request.seed

    async def _sample(
        self, request: ApiRequest, ids: list[int] | None
    ) -> tuple[SamplingParams, list[Completion]]:
        if ids is None or len(ids) >= self._context:
            message = (
                f"This model's maximum context length is {self._context} tokens, and the prompt fills it."
            )
            param = "messages" if isinstance(request, ChatRequest) else "prompt"
            raise ApiError(400, message, param, "context_length_exceeded")
        params = self._defaults.model_copy(update=request.sampling_params)
        params.max_tokens = min(params.max_tokens, self._context - len(ids))
        params.logprobs = max(params.logprobs or 0, request.alternatives or 0) or None
        params.seed = self._seed(request, ids)
        return params, await self._generate(ids, params.model_dump())


@functools.lru_cache(maxsize=32)
def _parser_for(parser: ReplyParser, variables_json: str, with_tools: bool) -> ReplyParser:
    """The parser for a request's chat template variables, having checked that it can serve the request."""
    if variables := json.loads(variables_json):
        renderer = parser.renderer
        template = ChatTemplate(renderer.tokenizer, renderer.chat_template_kwargs)
        for name in variables:
            if (
                name in _RESERVED_VARIABLES
                or not renderer.tokenizer.chat_template
                or not template.reads(name)
            ):
                message = f"This model's chat template has no setting '{name}'. Leave it out."
                raise ApiError(400, message, name, "unsupported_parameter")
        variables = renderer.chat_template_kwargs | variables
        parser = ReplyParser(Renderer(renderer.tokenizer, renderer.system_prompt, variables))
    if with_tools:
        parser.check_tools()
    return parser


def _call_id() -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
