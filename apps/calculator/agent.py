"""An ordinary agent on `openai-agents`, with one tool. It knows nothing of Forge."""

import operator

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def evaluate(expression: str) -> str:
    a, sign, b = expression.split()
    return f"{OPERATIONS[sign](int(a), int(b)):g}"


calculator = function_tool(evaluate, description_override="One of + - * / on two numbers.")


async def solve(prompt: str, base_url: str, api_key: str) -> str:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = Agent("Solver", model=OpenAIChatCompletionsModel("policy", client), tools=[calculator])
        return (await Runner.run(agent, prompt, max_turns=3)).final_output
