"""Changes to a recipe from the command line."""

from typing import Any

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.training.sections import Section


class Changes(Section):
    """Replacements for parts of a recipe, as the command line gives them."""

    matrix: str | None = None
    signals: str | None = None
    measurements: str | None = None
    layout: str | None = None
    noise_variance: float | None = None
    depth: int | None = None
    steps: int | None = None

    def apply(self, tree: dict[str, Any]) -> dict[str, Any]:
        """The recipe's tree with these replacements."""
        model, data = tree.get("model"), tree.get("data")
        if not isinstance(model, dict) or not isinstance(data, dict):
            return tree
        if "checkpoint" in model and (self.matrix or self.depth is not None):
            raise InputError("a checkpoint's matrix and depth cannot be changed.")
        if self.matrix:
            model["operator"] = {"file": self.matrix}
        if self.depth is not None:
            model["depth"] = self.depth
        if self.noise_variance is not None:
            # A model that was told the true noise still is; a deliberately wrong start stays.
            if "noise_variance" in model and (
                self.measurements or model["noise_variance"] == data.get("noise_variance")
            ):
                model["noise_variance"] = self.noise_variance
            data["noise_variance"] = self.noise_variance
        if self.signals:
            if data.pop("prior", None) is not None:
                data["kind"] = "signals"
            data |= {"signals": self.signals} | ({"layout": self.layout} if self.layout else {})
        if self.measurements:
            for of_simulation in ("noise_variance", "spread"):
                data.pop(of_simulation, None)
            data |= {"kind": "pairs", "measurements": self.measurements}
        if self.steps is not None:
            stages = tree.get("stages", {})
            tree["stages"] = [
                stage | {"steps": self.steps} if isinstance(stage, dict) else stage
                for stage in (stages if isinstance(stages, list) else [stages])
            ]
        return tree
