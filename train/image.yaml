# The shipped network for pictures: the shipped file's denoiser, schedule and noise finder,
# with an error map that is fitted from nothing. In a clone of the repository:
#   python train/prepare_pictures.py CID22_FOLDER
#   unrolled-vamp train image
# That script says where to get CID22 (Sneyers, Ben Baruch and Vaxman; CC BY-SA 4.0).
# bfloat16 suits a GPU, or a CPU with AMX or AVX-512 BF16. Turn it off on any other.
model: {checkpoint: runs/pictures/start.safetensors}
data:
  kind: pictures
  folder: runs/pictures/training
  validation_folder: runs/pictures/validation
  size: 99
  collaged: 0.1
  uneven: 0.15
  operators: {scrambled: 1, blocks: 0.8, fourier: 2.2, blur: 1.6, pixels: 2.6, mri: 0.9, ct: 0.7}
  validation_size: 2
stages:
  - loss: {kind: picture-errors, runs: 2400, bfloat16: true}
    only: error_map
    steps: 5000
    batch_size: 2
    learning_rate: 1e-2
    validate_every: 5000
seed: 0
notes:
  credit: >-
    Trained on CID22 (Sneyers, Ben Baruch and Vaxman; CC BY-SA 4.0), and on eleven CC0 and
    public-domain pictures from scikit-image.
