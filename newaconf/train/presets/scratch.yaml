# The default without --init: a model small enough for a few hours of speech and a CPU.
# Muon and the intermediate loss get it off CTC's opening plateau, where it emits only blanks.
intermediate_ctc_weight: 0.3

optimiser:
  name: muon
  learning_rate: 3.0e-3
  weight_decay: 1.0e-2

encoder:
  layers: 6
  width: 96
  kernel_size: 15
  subsampling_channels: 32
  scale_input: false
