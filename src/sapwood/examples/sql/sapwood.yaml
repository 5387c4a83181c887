# Questions about generated databases. For Spider, set tasks.train, tasks.eval and env.databases.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
env:
  name: sql
  turns: 2
  rows: 3
  opening:
    - {role: user, content: "CREATE TABLE lakes (name TEXT, depth INT);\n\nHow deep is the lake named Orva?"}
    - {role: assistant, content: "```sql\nSELECT depth FROM lakes WHERE name = 'Orva'\n```"}
    - {role: user, content: "depth\n31"}
    - {role: assistant, content: Done}
tasks: {eval: 128}
sampling: {max_tokens: 32}
train: {steps: 16, tasks_per_step: 6}
