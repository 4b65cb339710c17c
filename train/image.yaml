# One network for pictures under any operator: first its denoiser alone, then end to end.
#   python train/prepare_pictures.py && unrolled-vamp train image
# bfloat16 suits a GPU or a CPU with AMX. Turn it off on any other.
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
  size: 66
  collaged: 0.6
  validation_size: 6
stages:
  - &denoising
    loss: {kind: picture-denoising, bfloat16: true}
    data: {<<: *pictures, size: 64, operators: {}}
    only: denoiser
    steps: 10000
    batch_size: 16
    learning_rate: 1.2e-3
    validate_every: 1000
  - <<: *denoising  # Again, nearer the noise levels at which reconstructions end.
    loss: {kind: picture-denoising, bfloat16: true, deviations: [0.008, 0.5]}
    learning_rate: 8e-4
  - loss: {kind: picture-reconstruction, bfloat16: true}
    steps: 1400
    batch_size: 4
    learning_rate: 1e-2
    learning_rates: {denoiser: 6e-5, slopes: 4e-3}
    validate_every: 200
seed: 0
