# @package _global_
defaults:
  - override /model: localizer_paper
  - override /data: part_a

note: >-
  The rows of Pösl's Table 1 that have no depth, under two kinds of light. With the lamp on the
  camera, a part's shading changes with every roll. With the lamp on the table it changes only
  from one sequence to the next, as when their camera moved around an object that stood still.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: part_a,part_b,part_c
      data.options.lamp: camera,table
      +table1: gray,color
