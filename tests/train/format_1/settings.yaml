epochs: 3
batch_seconds: 4
dropout: 0
frontend: {mels: 8}
encoder: {layers: 1, width: 8, heads: 2, subsampling_channels: 2}
