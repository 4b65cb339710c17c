"""A small convolutional denoiser for pictures."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.denoisers.probed import ProbedDenoiser

_LARGEST_CHANGE = 10  # The denoiser moves no pixel by more than this many noise deviations.
_LARGEST_RATIO = 4  # At an edge that may lie on either side of a pixel, v exceeds t.
# The allocator takes larger temporaries from the operating system each time, which is slow.
_STRIP_ENTRIES = 2**21


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(features)


class _Blocks(nn.Sequential):
    """Residual blocks. A CPU takes a large picture in overlapping strips, to the same result."""

    def forward(self, features: Tensor) -> Tensor:
        channels, height, width = features.shape[1:]
        rows, overlap = max(_STRIP_ENTRIES // (channels * width), 32), 2 * len(self)
        if not features.is_cpu or height <= 2 * rows:
            return super().forward(features)
        strips = []
        for top in range(0, height, rows):
            above = min(top, overlap)
            strip = super().forward(features[..., top - above : top + rows + overlap, :])
            strips.append(strip[..., above : above + rows, :])
        return torch.cat(strips, -2)


class _Level(nn.Module):
    """Residual blocks around the coarser levels, which work at half of this resolution."""

    def __init__(self, widths: Sequence[int], blocks: Sequence[int]) -> None:
        super().__init__()
        self.before = _Blocks(*(_Residual(widths[0]) for _ in range(blocks[0])))
        self.coarser = self.after = None
        if len(widths) > 1:
            self.coarser = nn.Sequential(
                nn.Conv2d(widths[0], widths[1], 2, stride=2, bias=False),
                _Level(widths[1:], blocks[1:]),
                nn.ConvTranspose2d(widths[1], widths[0], 2, stride=2, bias=False),
            )
            self.after = _Blocks(*(_Residual(widths[0]) for _ in range(blocks[0])))

    def forward(self, features: Tensor) -> Tensor:
        features = self.before(features)
        if self.coarser is None or self.after is None:
            return features
        return self.after(self.coarser(features).add_(features))


class _VarianceHead(nn.Module):
    """The logit of v/t. It sees only the direction of its features, so units cancel."""

    def __init__(self, width: int, hidden: int = 32) -> None:
        super().__init__()
        self.select = nn.Linear(width, hidden - 4, bias=False)
        self.read = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 4))

    def forward(self, features: Tensor, deviations: Tensor) -> Tensor:
        seen = torch.cat([self.select(features.movedim(1, -1)), deviations.movedim(1, -1)], -1)
        return self.read(4 * functional.normalize(seen, dim=-1, eps=1e-30)).movedim(-1, 1) - 3


@register
class UNetDenoiser(ProbedDenoiser):
    """g(r, t) = r − U(r − ⟨r⟩, √t), with U a U-Net that is told the noise level of each pixel.

    It denoises the last two axes of r, of any size; channels, and the two parts of complex values,
    one at a time. U has no biases, so g(a r + b, a² t) = a g(r, t) + b for a > 0: the units of the
    picture do not matter. ``widths`` and ``blocks`` are the channels and residual blocks at half,
    quarter, ... resolution. Untrained, it changes nothing.

    With ``variance_output``, the same pass gives each pixel's posterior variance v, and the
    divergence is ⟨v/t⟩. Without it, a probe measures the divergence in a second pass.

    >>> from unrolled_vamp import Groups
    >>> message = Message(torch.rand(5, 7), torch.full((1, 1), 0.01), Groups(axes=2))
    >>> round(UNetDenoiser(widths=[8], blocks=[1])(message).divergence.item(), 3)
    1.0
    """

    for_pictures = True
    low_precision: bool = False
    """Whether to convolve in bfloat16: faster on a GPU or a CPU with AMX, and less exact."""

    def __init__(
        self,
        widths: Sequence[int] = (48, 64, 64),
        blocks: Sequence[int] = (2, 1, 1),
        variance_output: bool = False,
    ) -> None:
        # A smaller probe step drowns in the 10-bit products that GPUs use for convolutions.
        super().__init__(step=0.2)
        if not 1 <= len(widths) == len(blocks) <= 6:
            raise InputError("widths and blocks need one entry for each of 1 to 6 levels.")
        self.widths = [check_count("Each of widths", width, high=256) for width in widths]
        self.blocks = [check_count("Each of blocks", count, high=8) for count in blocks]
        self.head = nn.Conv2d(8, widths[0], 3, padding=1, bias=False)
        self.body = _Level(widths, blocks)
        self.tail = nn.Conv2d(widths[0], 4, 3, padding=1, bias=False)
        nn.init.zeros_(self.tail.weight)
        self.variance_output = bool(variance_output)
        self.variance_head = _VarianceHead(widths[0]) if variance_output else None

    def mean_and_variance(self, message: Message) -> tuple[Tensor, Tensor | None]:
        mean, *ratios = self._outputs(message, with_ratio=self.variance_output)
        return mean, ratios[0] * message.variance if ratios else None

    def denoise(self, message: Message) -> Tensor:
        return self._outputs(message, with_ratio=False)[0]

    def _outputs(self, message: Message, with_ratio: bool) -> list[Tensor]:
        """g(r, t), and v/t if it is wanted."""
        r, variance, groups = message
        if groups.axes < 2:
            raise InputError(
                "UNetDenoiser needs pictures, but the operator's signals are vectors. For a "
                "matrix on flattened pictures, use Blockwise(matrix, block=shape, shape=shape)."
            )
        if r.numel() == 0:  # pixel_unshuffle leaves an empty batch as it is.
            return [r, r.real]
        if r.is_complex():
            parts = Message(torch.stack([r.real, r.imag]), variance / 2, groups)
            mean, *ratios = self._outputs(parts, with_ratio)
            return [torch.complex(*mean), *(ratio.mean(0) for ratio in ratios)]
        deviation = variance.sqrt()
        noise, *logits = self._convolve(r, deviation, with_ratio)
        limit = _LARGEST_CHANGE * deviation
        return [r - noise.clamp(-limit, limit), *(_LARGEST_RATIO * z.sigmoid() for z in logits)]

    def _convolve(self, r: Tensor, deviation: Tensor, with_ratio: bool) -> list[Tensor]:
        height, width = r.shape[-2:]
        planes = torch.stack([r - r.mean((-2, -1), keepdim=True), deviation.expand(r.shape)], -3)
        planes = planes.reshape(-1, 2, height, width).to(self.head.weight.dtype)
        multiple = 2 ** len(self.widths)
        planes = functional.pad(planes, (0, -width % multiple, 0, -height % multiple))
        planes = functional.pixel_unshuffle(planes, 2)
        planes = planes.movedim(1, -1).contiguous().movedim(-1, 1)  # Channels last, under vmap too.
        chunks: Sequence[Tensor] = [planes]
        if r.is_cpu and not torch.compiler.is_compiling():
            entries = self.widths[0] * planes.shape[-2] * planes.shape[-1]
            chunks = planes.split(max(1, 2 * _STRIP_ENTRIES // entries))
        with torch.autocast(r.device.type, torch.bfloat16) if self.low_precision else nullcontext():
            outputs = torch.cat([self._heads(chunk, with_ratio) for chunk in chunks])
        outputs = functional.pixel_shuffle(outputs, 2)[..., :height, :width].to(r.dtype)
        return [output.reshape(r.shape) for output in outputs.unbind(1)]

    def _heads(self, planes: Tensor, with_ratio: bool) -> Tensor:
        features = self.body(self.head(planes))
        if self.variance_head is None or not with_ratio:
            return self.tail(features)
        return torch.cat([self.tail(features), self.variance_head(features, planes[:, 4:])], 1)
