# Tunes a 360M model to triage tickets. It stands in for the large API model that a team has in production.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-360M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: sft, lr: 1e-3}
tasks: {train: demonstrations.jsonl}
train: {epochs: 1, tasks_per_step: 4}
