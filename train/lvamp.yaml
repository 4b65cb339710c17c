# Learned VAMP on the standard problem. It starts from a wrong prior and a wrong noise level.
model:
  type: VAMP
  operator: {type: IIDGaussian, rows: 250, columns: 500, seed: 0}
  denoiser: {type: BernoulliGaussian, density: 0.3, variance: 0.3}
  noise_variance: 1e-2
  depth: 10
  learn: true
data:
  kind: prior
  prior: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 2e-5
stages:
  - {steps: 300, batch_size: 96, learning_rate: 0.15, validate_every: 100}
seed: 0
