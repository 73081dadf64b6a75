#!/usr/bin/env python3
"""Streams a chat answer with the openai package. Usage: openai_chat.py [HOST:PORT]"""

import os
import sys

from openai import OpenAI

server = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000"
client = OpenAI(base_url=f"http://{server}/v1", api_key=os.environ.get("LONGLEAF_API_KEY", "none"))

stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_completion_tokens=32,
    stream=True,
    stream_options={"include_usage": True},
    extra_body={"repetition_penalty": 1.05},  # Fields that OpenAI lacks go here.
)
for chunk in stream:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    elif chunk.usage:
        print(f"\n{chunk.usage.prompt_tokens} tokens in, {chunk.usage.completion_tokens} out")
