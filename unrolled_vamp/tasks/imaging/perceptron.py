"""The small network that the learned schedule, noise finder and error map are built from."""

from torch import Tensor, nn


class Perceptron(nn.Sequential):
    """Two hidden layers, which saturate on inputs unlike any seen. Untrained, it gives 0."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        last = nn.Linear(width, outputs)
        super().__init__(
            nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.Tanh(), last
        )
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.to(next(self.parameters()).dtype)).to(inputs.dtype)
