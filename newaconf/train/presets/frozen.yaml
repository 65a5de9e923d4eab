# Training on a laptop: the encoder is frozen and runs once. The default for w2v-BERT on a CPU.
tokenizer_type: char
batch_seconds: 20
dropout: 0.15
max_clip_seconds: 60

freeze:
  encoder: true

cache:
  enabled: true
  stretch: 0.15
  mix: 0.5

augmentation:
  speed_change: 0.15
  room_share: 0.7

spec_augment:
  frequency_masks: 0
  time_masks: 20
  time_width: 8
  time_share: 0.025

optimiser:
  learning_rate: 3.0e-3
  weight_decay: 0.1
  decay: linear
