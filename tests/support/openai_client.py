"""The official client, and answers that are checked to be the same whole and streamed."""

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.processes import PATIENCE


class Client:
    def __init__(self, server, api_key="none"):
        self.api = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.model = self.api.models.list().data[0].id

    def _both_ways(self, create, extra_body=None, **fields):
        extra = {"return_token_ids": True, **(extra_body or {})}
        fields = {"model": self.model, "seed": 1, "extra_body": extra, **fields}
        whole = create(**fields)
        chunks = list(create(**fields, stream=True, stream_options={"include_usage": True}))
        last = chunks[-1]
        assert last.choices == [] and not any(chunk.usage for chunk in chunks[:-1])
        assert last.usage.prompt_tokens == whole.usage.prompt_tokens
        assert last.usage.total_tokens == whole.usage.total_tokens
        assert len({chunk.id for chunk in chunks}) == 1
        for choice in whole.choices:
            parts = _parts(chunks, choice)
            assert [part.finish_reason for part in parts if part.finish_reason] == [
                choice.finish_reason
            ]
            assert [token for part in parts for token in part.token_ids] == choice.token_ids
        return whole, chunks

    def complete(self, prompt, **fields):
        whole, chunks = self._both_ways(self.api.completions.create, prompt=prompt, **fields)
        for choice in whole.choices:
            parts = _parts(chunks, choice)
            assert "".join(part.text for part in parts) == choice.text
            for name, values in choice.logprobs or ():
                assert [value for part in parts for value in getattr(part.logprobs, name)] == values
        return whole

    def chat(self, messages, **fields):
        create = self.api.chat.completions.create
        whole, chunks = self._both_ways(create, messages=messages, **fields)
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        for choice, joined in zip(
            whole.choices, state.current_completion_snapshot.choices, strict=True
        ):
            assert _said(joined.message) == _said(choice.message)
            if choice.logprobs:
                parts = _parts(chunks, choice)
                tokens = [token for part in parts for token in part.logprobs.content]
                assert tokens == choice.logprobs.content
        return whole


def _parts(chunks, choice):
    return [part for chunk in chunks for part in chunk.choices if part.index == choice.index]


def _said(message):
    calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    return message.role, message.content or "", getattr(message, "reasoning", ""), calls
