"""Total, direct and indirect effects of ablating a layer, a sublayer or a head."""

from hooked_tabular.effects.causal import causal_effects, reduce_rows
from hooked_tabular.effects.units import UNITS, Unit

__all__ = ["UNITS", "Unit", "causal_effects", "reduce_rows"]
