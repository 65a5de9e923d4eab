# NepConformer as the Nwāchā Munā paper fine-tunes it. From scratch, it has NepConformer's size.
keep_tokenizer: true
precision: fp32
epochs: 100
dropout: 0.1

# 64 clips a step. The authors' 4 clips x 8 batches x 2 GPUs, on one device.
batch_clips: 4
accumulate: 16
batch_seconds: 70
min_clip_seconds: 0.1
max_clip_seconds: 16.7

optimiser:
  name: adamw
  learning_rate: 1.0e-4
  final_learning_rate: 1.0e-6
  warmup_steps: 3000
  beta1: 0.9
  beta2: 0.98
  weight_decay: 1.0e-3
  max_gradient_norm: 1.0

spec_augment:
  frequency_masks: 2
  frequency_width: 27
  time_masks: 2
  time_width: 70
  time_share: 1.0

frontend:
  edges: reflect
