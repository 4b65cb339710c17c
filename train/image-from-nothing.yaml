# One network for pictures under any operator: its denoiser alone, then all layers end to end,
# then the noise finder and the error map. It takes many hours, and has not been run to its end.
#   python train/prepare_pictures.py CID22_FOLDER && unrolled-vamp train image-from-nothing
# That script says where to get CID22 (Sneyers, Ben Baruch and Vaxman; CC BY-SA 4.0).
# bfloat16 suits a GPU, or a CPU with AMX or AVX-512 BF16. Turn it off on any other.
model:
  type: ImageNetwork
  operator: null
  denoiser: {type: UNetDenoiser, widths: [48, 64, 96], blocks: [2, 1, 3], variance_output: true}
  depth: 12
  learn: true
  learned_schedule: true
data: &pictures
  kind: pictures
  folder: runs/pictures/training
  validation_folder: runs/pictures/validation
  size: 66
  collaged: 0.25
  phased: 0.12
  uneven: 0.15
  validation_size: 6
stages:
  - &denoising
    loss: &loss {kind: picture-denoising, deviations: [0.004, 1], variance_weight: 0.05, bfloat16: true}
    data: {<<: *pictures, size: 96, operators: {}}
    only: denoiser
    optimizer: muon
    steps: 60000
    batch_size: 12
    learning_rate: 1e-3
    validate_every: 1000
  - <<: *denoising  # Briefly in the precision that it will run in.
    loss: {<<: *loss, bfloat16: false}
    steps: 1000
    learning_rate: 3e-5
    validate_every: 250
  - loss: {kind: picture-reconstruction, bfloat16: true}
    optimizer: muon
    steps: 3000
    batch_size: 3
    learning_rate: 1e-2
    learning_rates: {denoiser: 1e-4, slopes: 2e-3, adviser: 2e-3}
    validate_every: 200
  - loss: {kind: picture-advice, bfloat16: true}
    data: {<<: *pictures, size: 99, collaged: 0.1, phased: 0}
    only: [noise_finder, error_map]
    steps: 6000
    batch_size: 2
    learning_rate: 5e-3
    validate_every: 500
seed: 0
