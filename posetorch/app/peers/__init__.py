"""Other methods as estimators, so that a baseline is one more value in a sweep."""

from posetorch.app.peers.linemod import LinemodPeer
from posetorch.app.peers.thumbnails import KernelRidgePeer, NearestViewPeer

PEERS = (KernelRidgePeer, LinemodPeer, NearestViewPeer)
