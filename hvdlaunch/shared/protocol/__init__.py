"""The messages between the launcher, the agents and the ranks, and their encoding in `wire`.

Both ends of a connection are always the same version, so messages may change freely.
"""

# The decoder knows a type only once its module has been imported.
from hvdlaunch.shared.protocol import facts, notices, onhost, orders, questions, reports

__all__ = ["facts", "notices", "onhost", "orders", "questions", "reports"]
