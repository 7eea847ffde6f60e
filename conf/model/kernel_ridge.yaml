_target_: posetorch.app.peers.KernelRidgePeer
size: 32
min_score: 0.0
seed: ${seed}
