"""VAMP and AMP written as general recursions, and the rectangular one as a symmetric one."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import TensorLike, abs2, seeded
from unrolled_vamp.layers.amp import AMPLayer, amp_step
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.spectral import SpectralOperator
from unrolled_vamp.theory.baselines import dense_matrix
from unrolled_vamp.theory.general import arguments
from unrolled_vamp.theory.general.orthogonal import OrthogonalRecursion
from unrolled_vamp.theory.general.rectangular import RectangularRecursion
from unrolled_vamp.theory.general.symmetric import SymmetricRecursion


class Reduction(NamedTuple):
    """A general recursion, with the matrix and the other arguments that make it a special case."""

    recursion: Any
    matrix: Tensor
    arguments: tuple[Any, ...]

    def run(self) -> Any:
        """The recursion's iterates."""
        return self.recursion(self.matrix, *self.arguments)

    def state_evolution(self, **options: int) -> Any:
        """Their Gaussian limit."""
        rows = (len(self.matrix),) if isinstance(self.recursion, RectangularRecursion) else ()
        return self.recursion.state_evolution(*rows, *self.arguments, **options)


def vamp_as_orthogonal(net: VAMP, x: TensorLike, noise: TensorLike) -> Reduction:
    """VAMP on y = A x + ``noise`` as the orthogonal recursion: pₖ = r₁ − x and qₖ = Vᵀ(r₂ − x).

    f_p = g(p + x) − x and f_q = (s ξ/σ² + γ q)/(s²/σ² + γ), with ξ = Uᵀw and s padded to N.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(50, 100), BernoulliGaussian(0.1), 1e-4, depth=3)
    >>> x, noise = net.denoiser.sample(100, 0, torch.float64), torch.full((50,), 0.01).double()
    >>> p, q = vamp_as_orthogonal(net, x, noise).run()
    >>> torch.allclose(x + p, net.trace(net.operator(x) + noise).messages)
    True
    """
    x, noise = _problem(net, VAMPLayer, x, noise)
    operator = net.operator
    if not isinstance(operator, Dense):
        raise InputError("The reduction needs a network with a dense matrix of its own.")
    measurement = net.make_problem(operator(x) + noise)
    first = net.start(measurement).message
    assert first is not None
    seen = operator.right.value.T
    unseen = torch.linalg.qr(seen, mode="complete").Q[:, seen.shape[1] :]
    padding = (0, unseen.shape[1])
    side_q = pad(operator.rotate(noise), padding), pad(operator.singular_values.value, padding)
    f_p, f_q = [], []
    for layer in net.layers:
        assert isinstance(layer, VAMPLayer)
        f_p.append(partial(_denoised_error, layer.denoiser))
        assumed = _assumed_noise(layer, operator, measurement.noise_variance)
        f_q.append(partial(_lmmse_error, pad(assumed, padding, value=1.0)))
    recursion = OrthogonalRecursion(f_p, f_q, net.depth, first="q")
    start = first.value - x, x, side_q, 1 / first.variance
    return Reduction(recursion, torch.cat([seen, unseen], 1), start)


def amp_as_rectangular(net: AMP, x: TensorLike, noise: TensorLike) -> Reduction:
    """AMP on y = A x + ``noise`` as the rectangular recursion: pᵏ⁺¹ = x − rᵏ and qᵏ = w − zᵏ.

    g(q) = q − w, e₀ = −x and eₖ(p) = ηₖ₋₁(x − p) − x. Each η keeps the variance that it was told
    in this run, and A and w are first scaled as AMP scales them.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> net = AMP(IIDGaussian(50, 100), BernoulliGaussian(0.1), depth=3)
    >>> x, noise = net.denoiser.sample(100, 0, torch.float64), torch.full((50,), 0.01).double()
    >>> p, q = amp_as_rectangular(net, x, noise).run()
    >>> torch.allclose(x - p, net.trace(net.operator(x) + noise).messages)
    True
    """
    x, noise = _problem(net, AMPLayer, x, noise)
    operator = net.operator_for(None)
    states = net.trace(operator(x) + noise).states

    def error(k: int, p: Tensor, x: Tensor) -> Tensor:
        if k == 0:
            return -x
        denoiser, variance = net.layers[k - 1].denoiser, states[k - 1].noisy.variance
        assert isinstance(denoiser, Denoiser)
        return _denoised_error(denoiser, -p, x, 1 / variance)

    errors = [partial(error, k) for k in range(net.depth)]
    recursion = RectangularRecursion(errors, lambda q, w: q - w, net.depth)
    scale = amp_step(operator, x).sqrt()
    return Reduction(recursion, scale * dense_matrix(operator), (0 * x, x, scale * noise))


def rectangular_as_symmetric(
    recursion: RectangularRecursion,
    matrix: TensorLike,
    start: TensorLike,
    side_p: Any = None,
    side_q: Any = None,
    *,
    seed: int = 0,
) -> Reduction:
    """The rectangular recursion as a symmetric one, of size L = M + N and twice the depth.

    W = √(M/L) [[B, A], [Aᵀ, C]] is GOE(L) once B and C are drawn to match. The functions act on
    the last N and the first M entries in turn: qᵏ is the top of u²ᵏ⁺¹, pᵏ⁺¹ the bottom of u²ᵏ⁺².

    >>> recursion = RectangularRecursion(lambda p, _: p.tanh(), lambda q, _: q.sin(), depth=2)
    >>> matrix, start = torch.randn(3, 5, dtype=torch.float64), torch.ones(5, dtype=torch.float64)
    >>> u = rectangular_as_symmetric(recursion, matrix, start).run()
    >>> torch.allclose(u[1::2, 3:], recursion(matrix, start).p)
    True
    """
    p = arguments.vector(start)
    _, transpose, rows, columns = arguments.products(matrix, p, square=False)
    size = rows + columns
    noise = torch.randn(size, size, generator=seeded(seed, "GOE blocks"), dtype=p.dtype)
    blocks = (noise + noise.T).to(p.device) / math.sqrt(2 * rows)
    blocks[:rows, rows:] = transpose(torch.eye(rows).to(p))
    blocks[rows:, :rows] = blocks[:rows, rows:].T.clone()

    def f(step: int, u: Tensor, sides: tuple[Any, Any]) -> Tensor:
        k, top = divmod(step, 2)
        if top:
            value = pad(recursion.g.value(k, u[..., :rows], sides[1]), (0, columns))
        else:
            value = pad(recursion.e.value(k, u[..., rows:], sides[0]), (rows, 0))
        return math.sqrt(size / rows) * value

    depth = 2 * recursion.depth
    symmetric = SymmetricRecursion([partial(f, step) for step in range(depth)], depth)
    start_and_sides = pad(p, (rows, 0)), (side_p, side_q)
    return Reduction(symmetric, math.sqrt(rows / size) * blocks, start_and_sides)


def _problem(net: Network, kind: type, x: TensorLike, noise: TensorLike) -> tuple[Tensor, Tensor]:
    extras = ("final_lmmse", "measure_variance", "self_tuning", "likelihood")
    is_plain = not (any(getattr(net, name, None) for name in extras) or net.outside_theory())
    for layer in net.layers:
        if not (is_plain and type(layer) is kind and net.denoiser.separable) or layer.mixes_layers:
            raise OutsideTheory(
                f"The reduction covers {kind.__name__}s with separable denoisers, and no damping, "
                "learned matrices, measured variances, tuning, likelihood or final stage."
            )
    operator = net.operator_for(None)
    x, noise = arguments.vector(x, "x").double(), arguments.vector(noise, "noise").double()
    if operator.is_complex or (x.shape, noise.shape) != ((operator.columns,), (operator.rows,)):
        raise InputError(
            f"The reduction needs a real matrix, one x of {operator.columns} entries and one noise "
            f"of {operator.rows}."
        )
    return x, noise


def _assumed_noise(layer: VAMPLayer, operator: SpectralOperator, variance: Tensor) -> Tensor:
    noise = (variance * (1 if layer.lmmse.noise is None else layer.lmmse.noise.value)).expand(
        operator.singular_values.shape
    )
    return noise if layer.lmmse.gains is None else noise * layer.lmmse.gains(operator, noise)


def _denoised_error(denoiser: Denoiser, p: Tensor, x: Tensor, precision: Tensor) -> Tensor:
    return denoiser(Message(p + x, 1 / precision)).value - x


def _lmmse_error(
    noise: Tensor, q: Tensor, side: tuple[Tensor, Tensor], precision: Tensor
) -> Tensor:
    xi, s = side
    return (s * xi / noise + precision * q) / (abs2(s) / noise + precision)
