"""The simulation that corrects the variances of ``reconstruct``."""

from collections.abc import Callable

from torch import Tensor

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.evaluation import simulation
from unrolled_vamp.evaluation.calibration import Calibration, calibrate
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE
from unrolled_vamp.layers.output import size_doubt
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.sparse.audit import Outcome

_FEWER = 4  # A draw that fails goes through every attempt, so `assess` has this many times more.


def simulate_errors(
    solve: Callable[[Problem], Outcome],
    network: VAMP,
    problem: Problem,
    best: Outcome,
    weights: Tensor,
) -> Calibration:
    """Shuffle the estimates that seem good, measure them as y was, and ``solve`` for them again.

    The ``network`` holds the matrix of unit columns and the likelihood. The calibration is for
    variances in the user's units, which are those of the unit columns times ``weights``.
    """
    is_model = best.is_good & (best.energy > 0)
    if not is_model.any():
        return Calibration()
    count = max(1, simulation.draw_count(problem.operator) // _FEWER)
    x = simulation.shuffled_draws(best.estimate[is_model], count, True, network.likelihood)
    noise = simulation.spread_over(best.noise_variance[is_model], count)
    own = (
        None
        if problem.weights is None
        else simulation.spread_over(problem.weights[is_model], count)
    )
    noise = noise if own is None else (noise / own).where(own > 0, 0)
    y = simulation.measure(problem.operator.product(x), noise, network.likelihood)
    told = simulation.spread_over(problem.noise_variance[is_model], count)
    drawn = network.make_problem(y, noise_variance=told)
    found = solve(drawn._replace(noise_is_known=problem.noise_is_known, weights=own))
    estimate, lengths = network.aligned(found.estimate, x), weights.sqrt()
    # The draws claim the error in the size of x too, and are doubted for it as the signals are.
    size_nmse, worst = size_doubt(network.likelihood, drawn, found.estimate, found.variance)
    size_nmse = size_nmse.where(worst <= RELIABLE_NMSE, worst)
    size_error = size_nmse.nan_to_num(1.0).clamp_max(1).unsqueeze(1) * abs2(found.estimate)
    variance = (found.variance + size_error) * weights
    return calibrate(x * lengths, estimate * lengths, variance, False, is_from_prior=False)
