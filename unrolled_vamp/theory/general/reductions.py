"""VAMP and AMP as cases of the general recursions, and one recursion as a case of another."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor, full_precision, seeded
from unrolled_vamp.layers.amp import AMPLayer, amp_step
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.theory.evolution.matrices import variance_profile
from unrolled_vamp.theory.general.arguments import operator_for, real_vectors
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
        """The Gaussian limit of the iterates. The options are ``samples`` and ``seed``."""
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
    x, noise = _checked(net, VAMPLayer, x, noise)
    if not isinstance(operator := net.operator, Dense):
        raise InputError("The reduction needs a network with a dense matrix of its own.")
    problem = net.make_problem(operator(x) + noise)
    first = net.start(problem).message
    assert first is not None
    # V is completed to a square matrix by a basis of the null space, where s and ξ are zero.
    right = operator.right.value.T
    null_space = torch.linalg.qr(right, mode="complete").Q[:, right.shape[1] :]
    padding = (0, null_space.shape[1])
    side_q = pad(operator.rotate(noise), padding), pad(operator.singular_values.value, padding)
    f_p = [partial(_denoiser_error, layer.get_submodule("denoiser")) for layer in net.layers]
    f_q = [
        partial(_lmmse_error, pad(_assumed_noise(layer, operator, problem), padding, value=1.0))
        for layer in net.layers
    ]
    return Reduction(
        OrthogonalRecursion(f_p, f_q, net.depth, first="q"),
        torch.cat([right, null_space], 1),
        (first.value - x, x, side_q, 1 / first.variance),
    )


def amp_as_rectangular(net: AMP, x: TensorLike, noise: TensorLike) -> Reduction:
    """AMP on y = A x + ``noise`` as the rectangular recursion: pᵏ⁺¹ = x − rᵏ and qᵏ = w − zᵏ.

    g(q) = q − w, e₀ = −x and eₖ(p) = ηₖ₋₁(x − p) − x. Each η keeps the variance that it was given
    in this run, and A and w are first scaled as AMP scales them.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> net = AMP(IIDGaussian(50, 100), BernoulliGaussian(0.1), depth=3)
    >>> x, noise = net.denoiser.sample(100, 0, torch.float64), torch.full((50,), 0.01).double()
    >>> p, q = amp_as_rectangular(net, x, noise).run()
    >>> torch.allclose(x - p, net.trace(net.operator(x) + noise).messages)
    True
    """
    x, noise = _checked(net, AMPLayer, x, noise)
    operator = net.operator_for(None)
    states = net.trace(operator(x) + noise).states

    def error(k: int, p: Tensor, x: Tensor) -> Tensor:
        if k == 0:
            return -x
        denoiser = net.layers[k - 1].get_submodule("denoiser")
        return _denoiser_error(denoiser, -p, x, 1 / states[k - 1].noisy.variance)

    errors = [partial(error, k) for k in range(net.depth)]
    recursion = RectangularRecursion(errors, lambda q, w: q - w, net.depth)
    scale = amp_step(operator, x).sqrt()
    return Reduction(recursion, scale * as_tensor(operator), (0 * x, x, scale * noise))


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
    p = real_vectors("start", start)
    operator = operator_for(matrix, p, square=False)
    with full_precision(p):
        entries = operator.adjoint(torch.eye(operator.rows).to(p))
    (rows, columns), size = entries.shape, sum(entries.shape)
    noise = torch.randn(size, size, generator=seeded(seed, "GOE blocks"), dtype=p.dtype)
    blocks = (noise + noise.T).to(p.device) / math.sqrt(2 * rows)
    blocks[:rows, rows:], blocks[rows:, :rows] = entries, entries.T

    def f(step: int, u: Tensor, sides: tuple[Any, Any]) -> Tensor:
        k, is_top = divmod(step, 2)
        if is_top:
            return scale * pad(recursion.g.value(k, u[..., :rows], sides[1]), (0, columns))
        return scale * pad(recursion.e.value(k, u[..., rows:], sides[0]), (rows, 0))

    depth, scale = 2 * recursion.depth, math.sqrt(size / rows)
    symmetric = SymmetricRecursion([partial(f, step) for step in range(depth)], depth)
    return Reduction(symmetric, blocks / scale, (pad(p, (rows, 0)), (side_p, side_q)))


def _checked(net: Network, kind: type, x: TensorLike, noise: TensorLike) -> tuple[Tensor, Tensor]:
    """x and the noise in double precision, if the network is the textbook algorithm."""
    extras = ("final_lmmse", "measure_variance", "self_tuning", "likelihood")
    is_plain = not (any(getattr(net, name, None) for name in extras) or net.outside_theory())
    is_plain = is_plain and all(type(each) is kind and not each.mixes_layers for each in net.layers)
    if not (is_plain and net.denoiser.separable) or variance_profile(net, net.operator):
        raise OutsideTheory(
            f"The reduction covers {kind.__name__}s with separable denoisers, and no damping, "
            "learned matrices, measured or uneven variances, tuning, likelihood or final stage."
        )
    operator = net.operator_for(None)
    x, noise = real_vectors("x", x).double(), real_vectors("noise", noise).double()
    if operator.is_complex or (x.shape, noise.shape) != ((operator.columns,), (operator.rows,)):
        raise InputError(
            f"The reduction needs a real matrix, one x of {operator.columns} entries and one noise "
            f"of {operator.rows}."
        )
    return x, noise


def _assumed_noise(layer: nn.Module, operator: Dense, problem: Problem) -> Tensor:
    """The σ² that this layer's LMMSE stage assumes in each mode, with its learned factors."""
    assert isinstance(layer, VAMPLayer)
    stage, noise = layer.lmmse, problem.noise_variance.expand(operator.singular_values.shape)
    noise = noise if stage.noise is None else noise * stage.noise.value
    return noise if stage.gains is None else noise * stage.gains(operator, noise)


def _denoiser_error(denoiser: nn.Module, p: Tensor, x: Tensor, precision: Tensor) -> Tensor:
    return denoiser(Message(p + x, 1 / precision)).value - x


def _lmmse_error(
    noise: Tensor, q: Tensor, side: tuple[Tensor, Tensor], precision: Tensor
) -> Tensor:
    xi, s = side
    return (s * xi / noise + precision * q) / (abs2(s) / noise + precision)
