"""The network for pictures against its state evolution, and with matrix-free solves.

UNROLLED_VAMP_DATA=DIR python benchmarks/image_theory.py [--device cuda]

Both use the first three 256×256 pictures.
"""

from images import ONE_OF_EACH, parser, problems, psnr, read_stacks

import unrolled_vamp as uvamp


def against_state_evolution(net, x):
    print("| ratio | MSE (dB) at layer | " + " | ".join(map(str, range(1, net.depth + 1))) + " |")
    print("| --- " * (net.depth + 2) + "|")
    for ratio in (0.1, 0.25):
        operator = uvamp.ScrambledDCT(x.shape[-2:], ratio).to(x.device)
        measured = (net.trace(operator(x), operator).estimates - x).square().mean((1, 2, 3))
        predicted = uvamp.state_evolution(net, x, 0.0, matrix=operator).mse
        for name, curve in (("measured", measured), ("predicted", predicted)):
            print(
                f"| {ratio} | {name} | " + " | ".join(f"{v:.1f}" for v in 10 * curve.log10()) + " |"
            )


def against_exact_solves(net, x):
    print("\n| operator | exact | matrix-free |\n| --- | --- | --- |")
    for name, make, deviation in ONE_OF_EACH:
        ((_, y, exact),) = problems([x], make, deviation)
        y = exact.check_measurements(y)
        pair = exact, uvamp.MatrixFree.wrap(exact)
        scores = (psnr(net(y, operator, deviation**2), x).mean() for operator in pair)
        print(f"| {name} | " + " | ".join(f"{score:.2f}" for score in scores) + " |")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    net, x = uvamp.load(options.model, options.device), read_stacks(options)[0][:3]
    against_state_evolution(net, x)
    against_exact_solves(net, x)
