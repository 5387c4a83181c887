# One node of eight 80 GB GPUs. Four sample the next step while four learn from this one. It has not been run.
version: 1
model: {name: Qwen/Qwen3-8B, lora: {rank: 32, alpha: 64}, context: 4096, chat_template_kwargs: {enable_thinking: false}}
algorithm: {name: grpo, lr: 2e-5, group_size: 8}
tasks:
  train: {dataset: openai/gsm8k, config: main}
  eval: {dataset: openai/gsm8k, config: main, split: test}
  fields: {prompt: question}
reward: math
sampling: {max_tokens: 1024}
sampler: {name: vllm, replicas: 4}
parallel: {name: data, ranks: 4}
rollout: {workers: 8, concurrency: 512, timeout: 900}
train: {steps: 200, tasks_per_step: 64, max_staleness: 1, micro_batch_tokens: 4096}
eval: {every: 20}
cluster:
  learner: {cpus: 4, memory_gb: 48}
  sampler: {cpus: 4, memory_gb: 32}
  worker: {cpus: 1}
