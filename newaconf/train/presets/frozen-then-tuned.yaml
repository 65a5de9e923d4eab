# Laid over `frozen`: the top of the encoder then learns too. The default for w2v-BERT on a GPU.
unfreeze:
  epochs: 10
