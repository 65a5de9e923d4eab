# Laid over `scratch`: about as many epochs of OpenSLR 43 as a CPU does in an hour.
epochs: 60
