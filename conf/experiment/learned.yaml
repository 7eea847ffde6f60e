# @package _global_
defaults:
  - override /model: localizer
  - override /data: part_c
  - override /depth: none

note: >-
  Part (c) in colour, with and without a small channel that is trained through the likelihood.
  The test views have poses and a light that training has not seen. Add learn.epochs=0,6 to see
  the channel before it is trained.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      channels: color_edges,color_edges_learned
