# Sixteen layers for measurements without noise. For your own matrix, add --matrix FILE.
model:
  type: VAMP
  operator: {type: IIDGaussian, rows: 250, columns: 500, seed: 0}
  denoiser: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 0
  depth: 16
  learn: denoiser
data:
  kind: prior
  prior: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 0
stages:
  - {steps: 200, batch_size: 128, learning_rate: 0.03}
seed: 0
