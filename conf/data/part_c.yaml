# Part (c): three training sequences of 256 views, and 196 test views.
defaults: [own]
builtin: part
options:
  name: c
  size: 256
  train_side: 16
  test_side: 14
  lamp: camera # Or table: what the light is fixed to.
