"""Runs in OpenVINO's venv: answers each line of prompts with their tokens and times.

usage: python -m bench.openvino_process MODEL THREADS
"""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def _generate(
    pipeline: genai.ContinuousBatchingPipeline, prompts: list[list[int]], tokens: int
) -> list[dict[str, Any]]:
    config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
    sent = time.perf_counter()
    handles = [
        pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), config)
        for index, prompt in enumerate(prompts)
    ]
    answers: list[dict[str, Any]] = [{"sent": sent, "tokens": [], "arrivals": []} for _ in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter()
        for handle, answer in zip(handles, answers, strict=True):
            for output in handle.read().values() if handle.can_read() else ():
                answer["tokens"] += output.generated_ids
                answer["arrivals"] += [now] * len(output.generated_ids)
    return answers


def main(folder: str, threads: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB. A cache that grows on demand would do so while it is timed.
    scheduler.max_num_batched_tokens = 512
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    for line in sys.stdin:
        print(json.dumps(_generate(pipeline, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
