"""An OpenAI-style HTTP endpoint over a generator service."""
