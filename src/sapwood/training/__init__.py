"""Training a language model. Start with `loop`, or with `supervised` for the algorithms that play nothing.

- Before it: `inputs` checks what the user gave, `startup` starts the engine and the workers, and `jobs` puts
  a run together. `stages` makes several runs one, and `handing_over` leaves a run to verl or slime.
- A step: `step_queue` has the `collector` play groups, `credit` and `batches` turn them into examples,
  `updates` plans what is learnt from those, and `stepping` moves the weights.
- After it: `metrics` and `evaluation` sum up, and the `journal` writes logs and checkpoints.
"""
