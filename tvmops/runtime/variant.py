"""What sets one compiled kernel of an operator apart from another."""

from dataclasses import dataclass

from tvmops.runtime.dtypes import compute_type
from tvmops.runtime.signature import Signature


@dataclass(frozen=True)
class Variant:
    """The inputs given and their types, the options given in place of None, and the gradients."""

    types: tuple[tuple[str, str], ...]
    given: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()

    @property
    def dtype(self) -> str:
        return self.types[0][1]

    @property
    def compute_type(self) -> str:
        return compute_type(self.dtype)

    def serves(self, wanted: "Variant", signature: Signature) -> bool:
        """Tell whether neutral inputs and unwritten gradients turn this variant into `wanted`."""
        neutral = {spec.name for spec in signature.inputs if spec.neutral}
        extra = set(self.types) - set(wanted.types)
        return (
            set(wanted.types) <= set(self.types)
            and all(name in neutral for name, _ in extra)
            and self.given == wanted.given
            and set(wanted.gradients) <= set(self.gradients)
            and bool(wanted.gradients) == bool(self.gradients)
        )

    def __str__(self) -> str:
        parts = [f"{dtype} {name}" for name, dtype in self.types] + list(self.given)
        gradients = f", gradient of {' and '.join(self.gradients)}" if self.gradients else ""
        return ", ".join(parts) + gradients
