algorithm: {name: ppo, rollout_steps: 64, gamma: 0.8}
env: {name: errand.py:Errand, options: {practise: door}}
train: {env_steps: 15000}
