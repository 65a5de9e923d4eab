# The source model of the transfer experiments: from scratch, on an hour of four speakers.
epochs: 22
batch_seconds: 40
