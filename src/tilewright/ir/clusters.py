"""The calls by which the blocks of a cluster reach each other. Each is a function of "ptx.cuh" or "tile.cuh"."""

ARRIVE, ARRIVE_RELAXED, WAIT = "tw::cluster_arrive", "tw::cluster_arrive_relaxed", "tw::cluster_wait"
# For an mbarrier that other blocks arrive at.
BARRIER_ARRIVE, BARRIER_WAIT = "tw::cluster_barrier_arrive", "tw::cluster_barrier_wait"
SEND_ELEMENT, SEND_VECTOR = "tw::store_element_in_block", "tw::copy_to_block"

SENDS = SEND_ELEMENT, SEND_VECTOR
WAITS = WAIT, BARRIER_WAIT
