"""The planner's inputs and results. The cost model and the search are in csrc/planner."""

from orthostrat._planner.cluster import Cluster, Constants, Device
from orthostrat._planner.model import Model
from orthostrat._planner.plans import Plan, estimate, plan

__all__ = ["Cluster", "Constants", "Device", "Model", "Plan", "estimate", "plan"]
