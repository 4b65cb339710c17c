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
  # B alone, which needs no signals; then the scalars around it; then everything.
  - {loss: decorrelation, only: matrices, steps: 150, batch_size: 1, learning_rate: 0.5, validate_every: 150}
  - {only: [denoiser, noise, gain], steps: 200, batch_size: 64, validate_every: 100}
  - {steps: 300, learning_rate: 0.01, learning_rates: {matrices: 0.015}, validate_every: 100}
seed: 0
