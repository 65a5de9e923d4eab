# Laid over `scratch`: as many epochs of OpenSLR 43 as two CPU cores do in under an hour.
epochs: 70
augmentation:
  speed_change: 0.15
  noisy_share: 0.25
spec_augment:
  time_masks: 6
