"""A very small Whisper, made with transformers alone and with no network."""

import torch

PROMPT = ("<|startoftranscript|>", "<|ne|>", "<|transcribe|>", "<|notimestamps|>")


def tiny_whisper(folder, seconds=2, max_label_length=32, seed=0, **config):
    """Write random weights to `folder`, as a release has them: with no language recorded.

    A token is one byte, so a Devanagari letter costs three, and the prompt and the end of text cost five.
    """
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    languages = [f"<|{code}|>" for code in LANGUAGES]  # All of them: the tokenizer finds one by its place.
    special = [PROMPT[0], *languages, "<|translate|>", *PROMPT[2:]]
    vocabulary = {
        token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])
    }
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    ids, end = tokenizer.get_vocab(), tokenizer.eos_token_id
    tokens = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    tokens |= {"decoder_start_token_id": ids[PROMPT[0]]}

    sizes = {"vocab_size": len(tokenizer), "d_model": 32, "begin_suppress_tokens": None}
    sizes |= {"max_source_positions": 50 * seconds, "max_target_positions": max_label_length}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 64}
    torch.manual_seed(seed)
    network = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes | tokens | config)
    )
    network.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=max_label_length,
        suppress_tokens=[ids[token] for token in special],
        begin_suppress_tokens=[ids["Ġ"], end],
        is_multilingual=True,
        lang_to_id={token: ids[token] for token in languages},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
    )
    network.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return folder
