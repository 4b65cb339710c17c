# One network for pictures under any operator. It needs a GPU.
#   python train/prepare_pictures.py && unrolled-vamp train image --device cuda
model:
  type: ImageNetwork
  operator: null
  denoiser: {type: UNetDenoiser}
  depth: 12
  learn: true
data: &pictures
  kind: pictures
  folder: runs/pictures/training
  validation_folder: runs/pictures/validation
  collaged: 0.6
  validation_size: 24
stages:
  - loss: picture-denoising
    data: {<<: *pictures, size: 96, operators: {}}
    only: denoiser
    steps: 20000
    batch_size: 160
    learning_rate: 1.2e-3
    validate_every: 5000
  - loss: picture-reconstruction
    steps: 5000
    batch_size: 24
    learning_rate: 1e-2
    learning_rates: {denoiser: 2e-4, slopes: 4e-3}
    validate_every: 500
seed: 0
