"""The pure function that turns declarations into an order or an error. It needs no torch."""

from stretto.plugins.plan.declaration import ROLES, Declaration
from stretto.plugins.plan.planner import Plan, make_plan

__all__ = ["ROLES", "Declaration", "Plan", "make_plan"]
