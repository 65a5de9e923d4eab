# whisper-tiny in the demo: a window that just holds its clips, and a rate that learns in few steps.
whisper_seconds: 4
epochs: 1
batch_clips: 4
accumulate: 1
optimiser:
  learning_rate: 2.0e-4
