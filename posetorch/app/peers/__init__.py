"""Other methods as estimators, so that a baseline is one more value in a sweep."""

from posetorch.app.peers.linemod import Linemod
from posetorch.app.peers.thumbnails import KernelRidge, NearestView

PEERS = (KernelRidge, Linemod, NearestView)
