"""Guards: when may the result of tracing some Python be used again?

Listing the places to check leaves each unlisted one stale. So a `Watch` finds what the trace could have read, from the
code that ran. That state, compared before and after, gives the trace's side effects, and it gives the `Guards`.
"""

from tilewright.guards.check import Binding, Guards
from tilewright.guards.reach import Change, Part
from tilewright.guards.watch import (
    ExpectedError,
    NeedsConstants,
    Obstacle,
    Watch,
    depend_on,
    dependencies,
    paused,
    resumed,
    users_line,
)

__all__ = [
    "Binding",
    "Change",
    "ExpectedError",
    "Guards",
    "NeedsConstants",
    "Obstacle",
    "Part",
    "Watch",
    "depend_on",
    "dependencies",
    "paused",
    "resumed",
    "users_line",
]
