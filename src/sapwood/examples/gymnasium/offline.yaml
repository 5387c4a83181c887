# Needs Sapwood's offline extra, and data of mixed quality:
#   sapwood train --out runs/teacher
#   sapwood eval runs/teacher eval.episodes=20 eval.random_share=0.4 --record clumsy.hdf5
#   sapwood eval runs/teacher eval.episodes=200 eval.random_share=1 --record random.hdf5
algorithm: cql
env: CartPole-v1
data: [clumsy.hdf5, random.hdf5]
train: {updates: 10000}
