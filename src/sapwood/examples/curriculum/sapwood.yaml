# A goal 24 moves away is seldom found by chance. With curriculum=[] far less is learnt.
algorithm: {name: ppo, rollout_steps: 64}
env: {name: field.py:Field, options: {distance: 24}}
curriculum:
  - {options: {distance: 2}, promote_at: 0.8}
  - {options: {distance: 5}, promote_at: 0.8}
  - {options: {distance: 12}, promote_at: 0.8}
train: {env_steps: 30000}
eval: {episodes: 100}
