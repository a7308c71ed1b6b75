"""Gradient norms by layer, and alerts that name the layer."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from drillyard.errors import DrillyardError

EXPLODING = 1e3
VANISHING = 1e-6  # of the whole gradient's norm
FAINT_UPDATES = 5  # in a row, before a gradient counts as vanished
SKIPS = 5  # in a row, which stop the run
WRAPPING = re.compile(r"^base_model\.model\.|\.(lora_[AB]|token_adapter|base_layer)\..*")


class Monitor:
    """Lasts for a whole run, through its optimisers and its resumes."""

    def __init__(self) -> None:
        self.skipped = 0
        self.alerts: list[dict[str, str]] = []
        self._skips = 0
        self._faint: dict[str, int] = {}
        self._names: Sequence[str] = ()
        self._norms: Sequence[float] = ()

    def admits(self, names: Sequence[str], norms: Sequence[float], total: float, scaled: bool) -> bool:
        """Whether this gradient may be applied. `scaled` is a loss scale that still falls, so overflow is expected."""
        self._names, self._norms = names, norms
        if not math.isfinite(total):
            self._skip(scaled)
            return False
        self._skips = 0
        if total > EXPLODING and not self._raised("exploding_gradient"):
            layer, norm = max(self.layers().items(), key=lambda item: item[1] or 0)
            advice = "Lower the learning rate, clip the gradient, or scale the data down."
            self._alert("exploding_gradient", layer, f"is exploding, with a norm of {norm:.2g}. {advice}")
        if min(norms, default=1) >= VANISHING * total:  # as nearly always, so that layers need not be summed
            self._faint = {}
        elif not self._raised("vanishing_gradient"):
            faint = [layer for layer, norm in self.layers().items() if (norm or 0) < VANISHING * total]
            # PPO's own head has no gradient once it fits the returns.
            self._faint = {layer: self._faint.get(layer, 0) + 1 for layer in faint if layer != "value_head"}
            if gone := [layer for layer, count in self._faint.items() if count >= FAINT_UPDATES]:
                advice = "Look for saturated or dead activations after it, or add normalisation or skip connections."
                self._alert("vanishing_gradient", gone[-1], f"has vanished beside the other layers'. {advice}")
        return True

    def layers(self) -> dict[str, float | None]:
        """The latest gradient's norm in each layer. None where it was not finite."""
        norms: dict[str, float] = {}
        for name, norm in zip(self._names, self._norms, strict=True):
            layer = WRAPPING.sub("", name) if name.startswith("base_model.model.") else name.rpartition(".")[0] or name
            norms[layer] = math.hypot(norms.get(layer, 0.0), norm)
        return {layer: float(f"{norm:.4g}") if math.isfinite(norm) else None for layer, norm in norms.items()}

    def state(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "alerts": self.alerts, "skips": self._skips, "faint": self._faint}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.skipped, self.alerts = state["skipped"], state["alerts"]
        self._skips, self._faint = state["skips"], state["faint"]

    def _skip(self, scaled: bool) -> None:
        self.skipped += 1
        if scaled:
            return
        self._skips += 1
        # The fault flows backward, so it began in the last layer that has it.
        layer, _ = max(reversed(self.layers().items()), key=lambda item: math.inf if item[1] is None else item[1])
        advice = "Check the data for NaN, lower the learning rate, or use float32 precision."
        if self._skips >= SKIPS:
            raise DrillyardError(f"The gradient of '{layer}' was not finite in {SKIPS} steps in a row. {advice}")
        if not self._raised("non_finite_gradient"):
            self._alert("non_finite_gradient", layer, f"was not finite. Such steps are skipped and counted. {advice}")

    def _raised(self, kind: str) -> bool:
        return any(alert["kind"] == kind for alert in self.alerts)

    def _alert(self, kind: str, layer: str, finding: str) -> None:
        self.alerts.append({"kind": kind, "layer": layer, "message": f"The gradient of '{layer}' {finding}"})
