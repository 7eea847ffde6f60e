# @package model
channels:
  - color
  - _target_: posetorch.features.channels.Learned
    seed: ${seed}
