# Eight nodes of eight 80 GB GPUs, for a model that reasons at length. It has not been run.
version: 1
model: {name: Qwen/Qwen3-32B, lora: {rank: 64, alpha: 128}, context: 16384}
algorithm: {name: grpo, lr: 1e-5, group_size: 8}
tasks:
  train: {dataset: AI-MO/NuminaMath-1.5}
  fields: {prompt: problem}
reward: math
sampling: {max_tokens: 12288}
sampler: {name: vllm, replicas: 8, gpus: 4}
parallel: {name: fsdp, ranks: 32}
rollout: {workers: 16, concurrency: 1024, timeout: 3600}
train: {steps: 500, tasks_per_step: 128, max_staleness: 2, micro_batch_tokens: 2048, keep_episodes: 20}
cluster:
  learner: {cpus: 4, memory_gb: 80}
  sampler: {cpus: 16, memory_gb: 128}
  worker: {cpus: 1}
