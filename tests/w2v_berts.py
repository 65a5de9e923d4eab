"""A very small w2v-BERT, made with transformers alone and with no network."""

import torch


def tiny_w2v_bert(folder, seed=0):
    """Write random weights to `folder`, as the release has them. Four of its six layers are kept."""
    import transformers

    config = transformers.Wav2Vec2BertConfig(
        hidden_size=32,
        num_hidden_layers=6,
        num_attention_heads=2,
        intermediate_size=64,
        conv_depthwise_kernel_size=5,
        left_max_position_embeddings=6,
        right_max_position_embeddings=2,
    )
    torch.manual_seed(seed)
    network = transformers.Wav2Vec2BertModel(config)
    with torch.no_grad():  # As made, its norms and its distances would hide a fault.
        for name, weight in network.named_parameters():
            weight.add_((0.5 if "distance" in name else 0.08) * torch.randn_like(weight))
    network.save_pretrained(folder)
    return folder
