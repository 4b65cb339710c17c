# One detector for any number of antennas, SNR and constellation. The weights read only ratios.
model:
  type: Detector
  constellation: {type: QAM, order: 16}
  depth: 10
  hidden: 16
  learn: true
  reuse: true  # Tall systems keep the fast classical layers: training gains nothing there.

# The ranges of SNR reach well past the waterfall, so that rare failures count too.
data:
  kind: channels
  validation_size: 32768
  systems:
    - {receivers: 4, senders: 4, qam: 4, snr_db: [6, 16]}
    - {receivers: 4, senders: 4, qam: 16, snr_db: [16, 28]}
    - {receivers: 8, senders: 4, qam: 64, snr_db: [16, 24]}
    - {receivers: 8, senders: 8, qam: 4, snr_db: [6, 13]}
    - {receivers: 8, senders: 8, qam: 16, snr_db: [16, 28]}
    - {receivers: 8, senders: 8, qam: 64, snr_db: [24, 31]}
    - {receivers: 15, senders: 8, qam: 16, snr_db: [13, 20], correlation: 0.5}
    - {receivers: 12, senders: 16, qam: 4, snr_db: [9, 14]}
    - {receivers: 16, senders: 16, qam: 16, snr_db: [16, 26]}
    - {receivers: 16, senders: 16, qam: 16, snr_db: [20, 27], correlation: 0.5}
    - {receivers: 32, senders: 32, qam: 16, snr_db: [16, 21]}
    - {receivers: 32, senders: 32, qam: 16, snr_db: [20, 26]}
    - {receivers: 24, senders: 24, qam: 16, snr_db: [21, 28]}
    - {receivers: 32, senders: 32, qam: 16, snr_db: [21, 28], correlation: 0.5}
    - {receivers: 32, senders: 32, qam: 64, snr_db: [25, 32]}
    - {receivers: 48, senders: 32, qam: 64, snr_db: [20, 24]}
    - {receivers: 31, senders: 16, qam: 16, snr_db: [10, 16]}
    - {receivers: 48, senders: 32, qam: 16, snr_db: [15, 21], correlation: 0.5}

stages:
  - {steps: 1500, batch_size: 2048, learning_rate: 0.005, loss: symbol-error, validate_every: 500}
seed: 1  # Rare failures vary twofold with the seed. This one was chosen on channels drawn for that.
