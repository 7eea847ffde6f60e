# @package model
channels:
  - color
  - edges
  - _target_: posetorch.features.channels.Learned
    seed: ${seed}
