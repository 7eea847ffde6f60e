path: null # A folder with poses.csv, a CSV file, or a BOP split.
pattern: null # Poses in the file names, such as obj1__{yaw}.png.
depth_scale: 1.0 # Millimetres per unit of the depth files.
object: null # The object's id in a BOP split.
mesh: null # A CAD file to train on. With a path as well, that is only tested on.
units: null # mm, cm, m or in; by default the format's own.
up: null # The axis of the mesh or the BOP model that points up; -y by default.
pitch: [-90, 90] # The views of the mesh to render.
yaw: [-180, 180]
distance: null # With camera=, in mm: perspective views, and a metric model.
size: null # Without, the side of orthographic views.
count: null
symmetry: null # In the mesh's frame, such as z:4 or z:inf.
builtin: null # A rendered part; conf/data lists them.
options: {} # For that part's function.
holdout: 0.25 # The share that eval tests on when there is no split column.
seed: 0
