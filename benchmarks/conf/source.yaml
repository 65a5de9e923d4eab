# The source model of the transfer experiments: from scratch, on an hour of four speakers.
epochs: 22
batch_seconds: 40
# NeMo's kind of encoder, as a ported model has.
encoder:
  feed_forward_factor: 4
  subsampling_channels: 32
  positions: relative
optimiser:
  learning_rate: 3.0e-3
  weight_decay: 0.01
  decay: cosine
augmentation:
  speed_change: 0
  room_share: 0
