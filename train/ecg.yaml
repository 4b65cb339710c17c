# Windows of 256 samples of an electrocardiogram, in mV at 360 Hz, from 64 measurements each.
#   python train/prepare_ecg.py [RECORDING] && unrolled-vamp train ecg
# The data is record 208 of the MIT-BIH Arrhythmia Database (Moody and Mark 2001, on PhysioNet).
model:
  type: VAMP
  operator: {type: IIDGaussian, rows: 64, columns: 256, seed: 0}
  denoiser: {fit: neural}
  noise_variance: 4e-5
  depth: 12
  damping: 0.7
  learn: true
data:
  kind: rescaled-signals
  signals: runs/ecg/train.npy
  noise_variance: 4e-5
  spread: 0.18
  validation_size: 500
stages:
  - loss: {kind: posterior}
    only: denoiser
    optimizer: muon
    steps: 3000
    batch_size: 32
    learning_rate: 6e-3
    validate_every: 300
  - only: [noise, gains]
    steps: 100
    batch_size: 32
    learning_rate: 1e-2
    validate_every: 50
seed: 0
