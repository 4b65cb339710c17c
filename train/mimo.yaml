# One detector for any number of antennas, SNR and constellation. The weights read only ratios.
model:
  type: Detector
  constellation: {type: QAM, order: 16}
  depth: 10
  hidden: 16
  learn: true

# Each range of SNR covers symbol error rates from about 1e-1 to 1e-3.
data:
  kind: channels
  validation_size: 16384
  systems:
    - {receivers: 4, senders: 4, qam: 4, snr_db: [6, 16]}
    - {receivers: 4, senders: 4, qam: 16, snr_db: [16, 28]}
    - {receivers: 8, senders: 4, qam: 64, snr_db: [16, 24]}
    - {receivers: 8, senders: 8, qam: 4, snr_db: [6, 13]}
    - {receivers: 8, senders: 8, qam: 16, snr_db: [16, 24]}
    - {receivers: 8, senders: 8, qam: 64, snr_db: [24, 31]}
    - {receivers: 16, senders: 8, qam: 16, snr_db: [13, 20], correlation: 0.5}
    - {receivers: 12, senders: 16, qam: 4, snr_db: [9, 14]}
    - {receivers: 16, senders: 16, qam: 16, snr_db: [16, 22]}
    - {receivers: 16, senders: 16, qam: 16, snr_db: [20, 27], correlation: 0.5}
    - {receivers: 32, senders: 32, qam: 16, snr_db: [16, 21]}
    - {receivers: 48, senders: 32, qam: 64, snr_db: [20, 24]}
    - {receivers: 64, senders: 32, qam: 16, snr_db: [11, 15]}
    - {receivers: 64, senders: 32, qam: 16, snr_db: [13, 17], correlation: 0.5}

stages:
  - {steps: 2500, batch_size: 2048, learning_rate: 0.006, loss: bit-cross-entropy, validate_every: 500}
