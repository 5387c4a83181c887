"""Times vLLM's offline engine on batches of prompts. It runs in vLLM's own environment."""

import json
import os
import sys
import time
from pathlib import Path

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))


def main() -> None:
    job, result = json.loads(Path(sys.argv[1]).read_text()), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM's processes print their logs, and stdout is for the result alone
    from vllm import LLM, SamplingParams

    # With no adapter: on a CPU, its LoRA is many times as slow.
    engine = LLM(job["model"], dtype="float32", max_model_len=512, enable_prefix_caching=True)
    settings = SamplingParams(n=job["group_size"], max_tokens=job["max_tokens"], temperature=1.0, logprobs=0)
    rows = []
    for prompts in job["steps"]:
        engine.reset_prefix_cache()  # as after every update
        started = time.perf_counter()
        groups = engine.chat(prompts, settings, use_tqdm=False)
        tokens = sum(len(reply.token_ids) for group in groups for reply in group.outputs)
        rows.append({"seconds": time.perf_counter() - started, "tokens_sampled": tokens})
    print(json.dumps(rows), file=result, flush=True)


if __name__ == "__main__":
    main()
