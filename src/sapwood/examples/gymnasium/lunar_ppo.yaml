# Needs Sapwood's box2d extra.
algorithm: {name: ppo, gamma: 0.999, gae_lambda: 0.98, rollout_steps: 512, epochs: 4}
env: {name: LunarLander-v3, count: 16}
train: {env_steps: 800000}
