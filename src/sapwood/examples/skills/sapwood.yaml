# Each skill is trained first, to walk to one place. The selector then learns the errand, whose reward comes last.
algorithm: {name: ppo, rollout_steps: 128}
env: errand.py:Errand
skills:
  policies: {key: to_key.yaml, door: to_door.yaml}
  steps: 8
train: {env_steps: 30000}
eval: {episodes: 100}
