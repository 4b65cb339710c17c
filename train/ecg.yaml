# Windows of 256 samples of an electrocardiogram, in mV at 360 Hz, from 64 measurements each.
#   python train/prepare_ecg.py [RECORDING] && unrolled-vamp train ecg
# The data is record 208 of the MIT-BIH Arrhythmia Database (Moody and Mark 2001, on PhysioNet).
model:
  type: WarmVAMP
  operator: {type: IIDGaussian, rows: 64, columns: 256, seed: 0}
  denoiser: {type: ConvDenoiser, prior: {fit: gaussian}}
  noise_variance: 4e-5
  depth: 10
  learn: true
data:
  kind: rescaled-signals
  signals: runs/ecg/train.npy
  noise_variance: 4e-5
  spread: 0.18
  validation_size: 500
stages:
  - loss: {kind: denoising, snr_db: [8, 30]}
    only: denoiser
    steps: 2000
    batch_size: 32
    learning_rate: 8e-3
    validate_every: 500
  - loss: {kind: reconstruction, intermediate: 0.1}
    steps: 900
    batch_size: 16
    learning_rates: {denoiser: 3e-3}
    validate_every: 100
seed: 0
