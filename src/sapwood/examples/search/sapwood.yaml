# Questions about a generated gazetteer. For your own, set tasks.train, tasks.eval and env.corpus.
version: 1
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
algorithm: {name: grpo, lr: 3e-4, group_size: 8}
env:
  name: search
  turns: 3
  passages: 1
  opening:
    - {role: user, content: "When was Orva founded?"}
    - {role: assistant, content: "<search>Orva</search>"}
    - {role: user, content: "Orva, founded in 1322, lies on the Ush and exports clay."}
    - {role: assistant, content: "<answer>1322</answer>"}
    - {role: user, content: "What does Elmo export?"}
    - {role: assistant, content: "<search>Elmo</search>"}
    - {role: user, content: "Elmo, founded in 1750, lies on the Aru and exports oats."}
    - {role: assistant, content: "<answer>oats</answer>"}
tasks: {eval: 128}
sampling: {max_tokens: 14}
train: {steps: 16, tasks_per_step: 6}
