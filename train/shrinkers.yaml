# Six shrinkers for ill-conditioned matrices, trained on state evolution: no signal is drawn.
# The network has no matrix of its own, and suits any size with this shape and spectrum.
model:
  type: VAMP
  operator: null
  denoiser: {type: PiecewiseLinear, knots: [1.5, 2.5, 3.5, 4.5], slopes: [0.02, 0.5, 2, 1.5, 1]}
  noise_variance: 2e-5
  depth: 6
  learn: true
data:
  kind: distribution
  prior: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 2e-5
  matrix: {type: Haar, rows: 250, columns: 500, condition_number: 100}
stages:
  - {steps: 150, learning_rate: 0.1, loss: state-evolution}
