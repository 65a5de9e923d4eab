# Fine-tuning in the demo: ten minutes of speech need small batches to make enough steps.
epochs: 12
batch_seconds: 20
