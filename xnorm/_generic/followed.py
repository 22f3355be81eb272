"""The formulas' functions, on arrays whose library may differentiate what is done to them."""

from xnorm._generic.math import ArrayMath
from xnorm._generic.measuring import constant
from xnorm._math.values import Value


class FollowedMath(ArrayMath):
    def screened(self, condition: Value, v: Value) -> Value:
        """v, through which a derivative passes only under the condition."""
        return v if isinstance(v, float) else self.where(condition, v, constant(self, v))
