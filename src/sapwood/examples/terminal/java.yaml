# As sapwood.yaml, with a Java migration that Maven grades. Under bubblewrap, this machine needs the packages that
# the task's Dockerfile names. terminal.sandbox=container builds that instead.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
terminal: {sandbox: {readable: [/etc/java-17-openjdk, /etc/maven], memory_mb: 8192}}
rollout:
  runtime: {name: http, command: [python, app.py, prompts/brief.yaml]}
  failure_reward: 0
  timeout: 600
sampling: {max_tokens: 96}
stages:
  - algorithm: {name: sft, lr: 1e-3}
    tasks: {train: demonstrations.jsonl}
    train: {epochs: 7, tasks_per_step: 1}
  - algorithm: {name: grpo, lr: 1e-4, group_size: 8}
    tasks: {train: java}
    train: {steps: 2, tasks_per_step: 1}
