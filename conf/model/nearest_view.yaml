_target_: posetorch.app.peers.NearestView
size: 32
min_score: 0.0
seed: ${seed}
