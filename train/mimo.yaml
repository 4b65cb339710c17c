# One detector for any number of antennas, SNR and constellation. The weights read only ratios.
model:
  type: Detector
  constellation: {type: QAM, order: 16}
  depth: 10
  readout_hidden: 48
  learn: true
  reuse: true

# The margins reach well past the waterfall, so that rare failures count too.
data:
  kind: channels
  validation_size: 2048
  systems:
    - &usual
      receivers: 4
      senders: 4
      margin_db: [-2, 16]
      correlation: [0, 0.95]
      qam: [4, 16, 64]
      prior_share: 0.25
    - {<<: *usual, receivers: 4, senders: 4, margin_db: [2, 20], correlation: [0.6, 0.95]}
    - {<<: *usual, receivers: 4, senders: 2, margin_db: [0, 14], qam: [16, 64, 256], spread_db: 30}
    - {<<: *usual, receivers: 8, senders: 4, margin_db: [-2, 11], spread_db: 20}
    - {<<: *usual, receivers: 8, senders: 4, margin_db: [2, 15], correlation: [0.6, 0.95]}
    - {<<: *usual, receivers: 16, senders: 4, margin_db: [-1, 12], correlation: [0.5, 0.95]}
    - {<<: *usual, receivers: 16, senders: 4, margin_db: [4, 13], correlation: [0.8, 0.95]}
    - {<<: *usual, receivers: 5, senders: 6, margin_db: [0, 18], spread_db: 20, prior_share: 0.5}
    - {<<: *usual, receivers: 8, senders: 8, margin_db: [-1, 12], correlation: 0}
    - {<<: *usual, receivers: 8, senders: 8, margin_db: [0, 17], spread_db: 20}
    - {<<: *usual, receivers: 12, senders: 8, margin_db: [0, 13], correlation: [0.4, 0.95]}
    - {<<: *usual, receivers: 16, senders: 8, margin_db: [-2, 11]}
    - {<<: *usual, receivers: 32, senders: 8, margin_db: [-1, 10], correlation: [0.5, 0.95]}
    - {<<: *usual, receivers: 12, senders: 16, margin_db: [0, 13], qam: [4, 16], prior_share: 0.5}
    - {<<: *usual, receivers: 16, senders: 16, margin_db: [-1, 11], correlation: 0}
    - {<<: *usual, receivers: 16, senders: 16, margin_db: [0, 15], spread_db: 20}
    - {<<: *usual, receivers: 16, senders: 16, margin_db: [3, 18], correlation: [0.6, 0.95]}
    - {<<: *usual, receivers: 24, senders: 16, margin_db: [-1, 11]}
    - {<<: *usual, receivers: 32, senders: 16, margin_db: [-2, 8], spread_db: 20}
    - {<<: *usual, receivers: 32, senders: 16, margin_db: [0, 12], correlation: [0.6, 0.95]}
    - {<<: *usual, receivers: 64, senders: 16, margin_db: [-2, 9]}
    - {<<: *usual, receivers: 32, senders: 32, margin_db: [-1, 10], correlation: 0}
    - {<<: *usual, receivers: 32, senders: 32, margin_db: [1, 15]}
    - {<<: *usual, receivers: 48, senders: 32, margin_db: [-1, 10]}
    - {<<: *usual, receivers: 64, senders: 32, margin_db: [-2, 7], correlation: [0, 0.6]}
    - {<<: *usual, receivers: 64, senders: 32, margin_db: [-1, 10], correlation: [0.6, 0.95]}

# The layers stay classical: with learned steps, their rare failures grow more frequent.
stages:
  - steps: 3000
    batch_size: 6144
    learning_rate: 0.007
    only: readout
    loss: {kind: bit-cross-entropy, caution: 0.25}
    validate_every: 3000
