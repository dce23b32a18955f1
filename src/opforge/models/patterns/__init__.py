"""The computations that the library has an operator for, as they appear in a traced graph.

Each module has matchers, which read the graph, and the functions that then run in its place.
"""

from opforge.models.patterns import gates, norms, residuals, rotary, routing
from opforge.models.patterns.fusion import Fusion, Matcher, Search

MATCHERS: tuple[Matcher, ...] = (
    norms.match_sum_and_norm,
    residuals.match_norm_of_residual,
    norms.match_norm,
    gates.match_mlp,
    gates.match_gate_and_projection,
    gates.match_gate,
    rotary.match_pair,
    rotary.match_single,
    routing.match_routing,
)

__all__ = ["MATCHERS", "Fusion", "Search"]
