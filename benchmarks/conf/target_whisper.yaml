# whisper-tiny on the same clips, cut down to what a CPU can do in ten minutes.
whisper_seconds: 14
epochs: 2
batch_clips: 4
accumulate: 1
optimiser:
  learning_rate: 2.0e-4
