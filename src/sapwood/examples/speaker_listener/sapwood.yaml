# A speaker who sees the goal learns to tell a listener who can move. Needs Sapwood's pettingzoo extra.
# algorithm=matd3 and algorithm=ippo work as well.
algorithm: maddpg
env: mpe/simple_speaker_listener-v4
train: {env_steps: 80000}
eval: {episodes: 200}
