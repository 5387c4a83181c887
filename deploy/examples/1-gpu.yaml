# One 80 GB GPU, which vLLM and the learner take in turns. It has not been run.
version: 1
model: {name: Qwen/Qwen3-4B, lora: {rank: 32, alpha: 64}, context: 4096, chat_template_kwargs: {enable_thinking: false}}
algorithm: {name: grpo, lr: 2e-5, group_size: 8}
tasks:
  train: {dataset: openai/gsm8k, config: main}
  eval: {dataset: openai/gsm8k, config: main, split: test}
  fields: {prompt: question}
reward: math
sampling: {max_tokens: 1024}
sampler: {name: vllm, colocate: true}
rollout: {concurrency: 256, timeout: 900}
train: {steps: 200, tasks_per_step: 32, micro_batch_tokens: 8192}
eval: {every: 20}
cluster:
  learner: {cpus: 4, memory_gb: 48}
  sampler: {cpus: 2, memory_gb: 24}
