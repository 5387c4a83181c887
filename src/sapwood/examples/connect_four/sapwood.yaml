# Self-play, measured against a random player. Needs Sapwood's pettingzoo extra.
algorithm: {name: ppo, rollout_steps: 64, epochs: 4, normalize_observations: false}
env: {name: classic/connect_four-v3, count: 64}
network: {hidden: [128, 128]}
self_play: {pool: 8, every: 20000}
train: {env_steps: 300000}
eval: {episodes: 1000}
