# The paper's experiments on 26 minutes of slr43. The `paper` preset's warm-up alone is longer than such a run.
epochs: 8
batch_seconds: 30
