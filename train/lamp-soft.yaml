# Tied LAMP with a soft threshold, on the standard problem.
model:
  type: AMP
  operator: {type: IIDGaussian, rows: 250, columns: 500, seed: 0}
  denoiser: {type: SoftThreshold, threshold: 2.0}
  depth: 7
  learn: [denoiser, noise, matrices]
  tied: matrices
data:
  kind: prior
  prior: {type: BernoulliGaussian, density: 0.1, variance: 1.0}
  noise_variance: 2e-5
stages:
  # B alone, which needs no signals; then the scalars around it; then everything.
  - {loss: decorrelation, only: matrices, steps: 150, batch_size: 1, learning_rate: 0.5, validate_every: 150}
  - {only: [denoiser, noise, gain], steps: 800, batch_size: 64, learning_rate: 0.05, validate_every: 200}
  - {steps: 1500, batch_size: 256, learning_rate: 0.005, learning_rates: {matrices: 0.02}}
seed: 0
