# OpenCV's, from the extra `peers`.
_target_: posetorch.app.peers.LinemodPeer
min_score: 0.75
seed: ${seed}
