# Laid over `scratch`: as many epochs of OpenSLR 43 as a CPU does in under an hour.
epochs: 52
