# Whisper as the Nwāchā Munā paper fine-tunes Whisper-Small. The default when --init is a Whisper.
epochs: 10
# The authors set 0.2 after the layers had been built, so their figures are those of none.
dropout: 0.0
best_by: wer

batch_clips: 8
accumulate: 2
batch_seconds: 240

optimiser:
  learning_rate: 1.0e-5
  final_learning_rate: 0
  beta2: 0.999
  weight_decay: 0
