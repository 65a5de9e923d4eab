# The default without --init: a model small enough for a few hours of speech and a CPU.
# docs/results.md has what each choice is worth.
tokenizer_type: char
intermediate_ctc_weight: 0.3

augmentation:
  speed_change: 0.1
  room_share: 0.3

optimiser:
  name: muon
  learning_rate: 6.0e-3
  weight_decay: 0.1
  decay: linear

encoder:
  layers: 6
  width: 96
  feed_forward_factor: 2
  kernel_size: 15
  subsampling_channels: 16
  scale_input: false
  positions: rotary
