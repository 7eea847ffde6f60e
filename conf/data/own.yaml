path: null # A folder with poses.csv, a folder of such, a CSV file, or a BOP split.
pattern: null # Poses in the file names, such as obj1__{yaw}.png.
depth_scale: 1.0 # Millimetres per unit of the depth files.
object: null # The object's id in a BOP split; for bop, also a list.
mesh: null # A CAD file to train on. With a path as well, that is only tested on.
units: null # mm, cm, m or in; by default the format's own.
up: null # The axis of the mesh or the BOP model that points up; -y, or for bop z.
pitch: [-90, 90] # The views of the mesh to render.
yaw: [-180, 180]
distance: null # With camera=, in mm: [near, far] to search, or one to render from.
size: null # Without, the side of orthographic views.
count: null
image: null # One picture of a flat part to teach from.
mask: null # The part in that picture, as a file;
box: null # or as [x, y, width, height].
origin: null # The pixel [x, y] whose place is reported; by default the centre.
inverted: false # Also find it with dark and light swapped.
symmetry: null # In the mesh's frame, such as z:4 or z:inf.
builtin: null # A rendered part; conf/data lists them.
options: {} # For that part's function.
holdout: 0.25 # The share that eval tests on when there is no split column.
seed: 0
