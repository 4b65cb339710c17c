# Tied LAMP with a posterior-mean denoiser, on the standard problem: one learned B for all layers.
model:
  type: AMP
  operator: {type: IIDGaussian, rows: 250, columns: 500, seed: 0}
  denoiser: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  depth: 10
  learn: [denoiser, noise, matrices]
  tied: matrices
data:
  kind: prior
  prior: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 2e-5
stages:
  # Two layers move B at a fifth of the cost. A pseudo-inverse, as in lamp-soft.yaml, ends 1 dB worse.
  - {depth: 2, steps: 200, learning_rates: {matrices: 0.1}, validate_every: 200}
  - {steps: 500, validate_every: 100}
seed: 0
