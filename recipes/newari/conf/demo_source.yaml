# The demo's stand-in for a pretrained Nepali model: tiny, and trained from scratch in a minute or two.
epochs: 12
batch_seconds: 20
dropout: 0.0
encoder:
  layers: 4
  width: 64
