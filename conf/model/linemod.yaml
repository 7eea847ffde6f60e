# OpenCV's, from the extra `peers`.
_target_: posetorch.app.peers.Linemod
min_score: 0.75
seed: ${seed}
