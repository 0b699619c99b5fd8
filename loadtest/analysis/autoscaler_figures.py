"""The autoscaler's part of summary.json. `autoscaler.py` works it out."""

import msgspec


class Autoscaler(msgspec.Struct, kw_only=True):
    target_in_flight: float  # requests, running and waiting, for each replica
    in_flight_at_capacity: float
    scales_at_rps: float  # the rate for each replica at which the target adds one
    min_replicas: int
    max_replicas: int | None  # None without --peak-rate or --replicas
    doubling_s: float  # the shortest time in which traffic is taken to double
    cold_start_s: float | None  # None if it was neither given nor measured
    reserve_share: float | None  # capacity kept beyond the traffic of the moment
    reserve_replicas: int | None  # the same in replicas, on the way up to the peak
