# The default of `distill` without --init. It lists only how it differs from `scratch`.
vary_voices: true

encoder:
  width: 144
