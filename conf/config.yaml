defaults:
  - _self_
  - model: bilinear
  - data: own
  - channels: null
  - depth: sensor
  - logger: none
  - trainer: default
  - experiment: null
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

command: ??? # Set by the first word on the command line.
out: ??? # A file for fit, predict, detect and track; a folder otherwise.
weights: null # A saved model; several with commas between; or a folder of them.
classes: [] # Import paths of your own classes that those weights need.
input: null # An image, a video, or a folder of images, of rgb/ and depth/, or of views.
overlays: null # A new folder or video, for the input with its poses drawn.
camera_to_robot: null # A file with a 4 x 4 matrix in mm, for poses in a robot's frame.
counts: null # For detect: the most instances in an image; one number, or one by part.
overlap: null # For detect: the share of an instance that better ones may explain.
mesh: null # For render; the same as data.mesh.
camera: null # A calibration file, for metric poses and perspective renderings.
device: auto
split: test # The rows that eval scores, or the split that bop runs.
seed: 0 # The model's seed. The data has its own.
resume: false # In a sweep, run only the jobs that have not succeeded.
note: null # Text for the top of the report.
published: [] # Figures to print beside a sweep's own; see conf/experiment.
learn: # For channels with weights, such as those of channels=color_learned.
  epochs: 6 # 0 keeps their weights as they are.
  checkpoints: null # A folder to save each epoch in, and to go on from.
  lr: 0.02
  batch_size: 4
  near: 4
  wrong: 2
  apart: light
bop:
  jobs: null # How many jobs share the work: 8 with a launcher, and otherwise 1.
  job: 0 # Set for each of them.

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: .
