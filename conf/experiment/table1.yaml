# @package _global_
defaults:
  - override /data: part_a # So that data.options can be set for all three parts.

note: >-
  Pösl, Heigl and Niemann's Table 1. Our rendered parts (a), (b) and (c) stand in for the
  objects that they photographed, so compare the trends, not the digits. We read their failure
  rule as over 10 px or over 9 degrees, and give errors over the other images. Models with
  depth are trained on Depth4. They published only two rows for (a). Figure 2 is in each
  report of a job with depth.
published:
  - when: {data: part_a, table1: gray}
    figures:
      fail_percent: 0
      success_translation_mean: 1.1
      success_translation_max: 2.5
      success_roll_mean: 1.3
      success_roll_max: 3.2
      success_external_mean: 1.3
      success_external_max: 6.8
  - when: {data: part_a, table1: color_depth4}
    figures:
      fail_percent: 0
      success_translation_mean: 1.1
      success_translation_max: 2.5
      success_roll_mean: 1.3
      success_roll_max: 4.0
      success_external_mean: 1.2
      success_external_max: 3.4
  - when: {data: part_b, table1: gray}
    figures:
      fail_percent: 33
      success_translation_mean: 2.5
      success_translation_max: 5.3
      success_roll_mean: 0.4
      success_roll_max: 2.4
      success_external_mean: 3.5
      success_external_max: 8.6
  - when: {data: part_b, table1: color}
    figures:
      fail_percent: 2
      success_translation_mean: 1.4
      success_translation_max: 3.4
      success_roll_mean: 0.9
      success_roll_max: 3.2
      success_external_mean: 2.0
      success_external_max: 8.3
  - when: {data: part_b, table1: gray_depth4}
    figures:
      fail_percent: 0
      success_translation_mean: 1.4
      success_translation_max: 2.6
      success_roll_mean: 0.7
      success_roll_max: 2.9
      success_external_mean: 1.2
      success_external_max: 4.3
  - when: {data: part_b, table1: color_depth1}
    figures:
      fail_percent: 0
      success_translation_mean: 1.1
      success_translation_max: 2.9
      success_roll_mean: 0.9
      success_roll_max: 3.1
      success_external_mean: 1.9
      success_external_max: 7.2
  - when: {data: part_b, table1: color_depth4}
    figures:
      fail_percent: 0
      success_translation_mean: 1.1
      success_translation_max: 2.5
      success_roll_mean: 1.0
      success_roll_max: 2.9
      success_external_mean: 1.3
      success_external_max: 4.5
  - when: {data: part_c, table1: gray}
    figures:
      fail_percent: 55
      success_translation_mean: 1.8
      success_translation_max: 3.5
      success_roll_mean: 1.3
      success_roll_max: 5.9
      success_external_mean: 3.7
      success_external_max: 8.9
  - when: {data: part_c, table1: color}
    figures:
      fail_percent: 37
      success_translation_mean: 1.3
      success_translation_max: 3.2
      success_roll_mean: 2.1
      success_roll_max: 6.7
      success_external_mean: 2.8
      success_external_max: 8.9
  - when: {data: part_c, table1: gray_depth4}
    figures:
      fail_percent: 29
      success_translation_mean: 1.5
      success_translation_max: 3.3
      success_roll_mean: 1.9
      success_roll_max: 7.1
      success_external_mean: 2.5
      success_external_max: 8.8
  - when: {data: part_c, table1: color_depth1}
    figures:
      fail_percent: 39
      success_translation_mean: 1.3
      success_translation_max: 3.8
      success_roll_mean: 2.3
      success_roll_max: 7.9
      success_external_mean: 3.0
      success_external_max: 8.9
  - when: {data: part_c, table1: color_depth4}
    figures:
      fail_percent: 22
      success_translation_mean: 1.3
      success_translation_max: 3.6
      success_roll_mean: 2.3
      success_roll_max: 6.8
      success_external_mean: 2.5
      success_external_max: 8.5
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: localizer_paper,localizer
      data: part_a,part_b,part_c
      +table1: gray,color,gray_depth4,color_depth1,color_depth4
