"""Very small CTC models of each architecture, made with transformers alone and with no network."""

import json

import torch

from tests.helpers import RATE

TOKENS = ("<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE'")
PIECES = ("<pad>", "<s>", "</s>", "<unk>", "▁", *"abc", "▁a", "bc", "▁cab")

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_WAVEFORM = _LAYERS | {"conv_dim": [8] * 3, "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
_WAVEFORM |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_MELS = _LAYERS | {"num_mel_bins": 16}


def tiny_ctc(folder, kind="wav2vec2", tokens=None, tokenizer=None, rows=None, **changes):
    """Write random weights and a processor to `folder`. `tokenizer` is one, or the options for one."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer is None and kind in ("lasr_ctc", "granite_speech5_ctc", "omniasr_ctc"):
        tokenizer = subword_tokenizer(byte_level=kind == "granite_speech5_ctc")
    elif tokenizer is None or isinstance(tokenizer, dict):
        tokenizer = transformers.Wav2Vec2CTCTokenizer(
            write_vocab(folder, tokens or TOKENS), **tokenizer or {}
        )
    rows = rows or tokenizer.vocab_size

    sizes, extractor = _WAVEFORM, transformers.Wav2Vec2FeatureExtractor()
    if kind == "wav2vec2-bert":
        sizes, extractor = _LAYERS | {"output_hidden_size": 16}, transformers.SeamlessM4TFeatureExtractor()
    elif kind == "omniasr_ctc":
        sizes, extractor = (
            {"audio_config": _WAVEFORM, "blank_token_id": 1},
            transformers.OmniASRFeatureExtractor(),
        )
    elif kind == "lasr_ctc":
        sizes = {"encoder_config": _MELS | {"subsampling_conv_channels": 8}}
        extractor = transformers.LasrFeatureExtractor(16)
    elif kind == "granite_speech5_ctc":
        sizes = {"encoder_config": _MELS | {"vocab_size": rows, "context_size": 8}}
        extractor = transformers.GraniteSpeech5FeatureExtractor(16)
    sizes = sizes | {"vocab_size": rows, "pad_token_id": tokenizer.pad_token_id} | changes
    torch.manual_seed(0)
    network = transformers.AutoModelForCTC.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for name, tensor in network.state_dict().items():  # So that the output follows the audio.
        if tensor.dim() > 1:
            tensor.normal_(std=(tensor.numel() / len(tensor)) ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.05)
    for part in (network, extractor, tokenizer):
        part.save_pretrained(folder)
    return folder


def write_vocab(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(folder / "vocab.json")


def subword_tokenizer(byte_level=False):
    import tokenizers
    import transformers

    if byte_level:
        ids = {piece.replace("▁", "Ġ"): index for index, piece in enumerate([*PIECES[:-1], "Ã©"])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("Ġ", "a"), ("b", "c")]))
        backend.decoder = tokenizers.decoders.ByteLevel()
    else:
        backend = tokenizers.Tokenizer(
            tokenizers.models.Unigram([(each, -(len(each) ** 0.5)) for each in PIECES], 3)
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = tokenizers.decoders.Metaspace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.ParakeetTokenizer(tokenizer_object=backend, **special)


def tiny_mms(folder):
    """Three languages, laid out as facebook/mms-1b-all is: the main weights are the English ones."""
    import safetensors.torch
    import transformers

    tiny_ctc(folder, adapter_attn_dim=4, do_stable_layer_norm=True, feat_extract_norm="layer")
    english = safetensors.torch.load_file(folder / "model.safetensors")
    vocabularies = {"eng": TOKENS, "npi": (*TOKENS[:5], *"कखगम"), "new": (*TOKENS[:4], *"मगखक|ङचछज")}
    for code, tokens in vocabularies.items():
        adapter = {
            name: tensor for name, tensor in english.items() if "adapter_layer" in name or "lm_head" in name
        }
        if code != "eng":
            adapter = {name: torch.randn_like(tensor) for name, tensor in adapter.items()}
            adapter |= {
                "lm_head.weight": torch.randn(len(tokens), 16),
                "lm_head.bias": torch.zeros(len(tokens)),
            }
        safetensors.torch.save_file(adapter, folder / f"adapter.{code}.safetensors")
        torch.save(adapter, folder / f"adapter.{code}.bin")
    nested = {code: {token: index for index, token in enumerate(each)} for code, each in vocabularies.items()}
    (folder / "vocab.json").write_text(json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), target_lang="eng").save_pretrained(folder)
    return folder


def by_transformers(source, clips, **options):
    """For each clip alone, its logits [frames, rows] and its text, less the marks that we do not write."""
    import transformers

    network = transformers.AutoModelForCTC.from_pretrained(source, **options)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, target_lang=options.get("target_lang"))
    results = []
    for clip in clips:
        with torch.no_grad():
            logits = network(**extractor(clip, sampling_rate=RATE, return_tensors="pt")).logits[0]
        text = tokenizer.decode(logits.argmax(-1).tolist())
        results.append((logits, " ".join(text.replace("<s>", "").replace("</s>", "").split())))
    return results
