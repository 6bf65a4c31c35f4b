"""Simulates a server under real traffic: the engine's own scheduler, with priced steps in place of a GPU."""

from tensorcast.planner.simulation.deployment import simulate_rate
from tensorcast.planner.simulation.workers import Workers

__all__ = ["Workers", "simulate_rate"]
