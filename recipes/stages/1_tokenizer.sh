# shellcheck shell=bash disable=SC2034,SC2154
# Stage 1: learn a tokenizer from the training transcripts
inputs="train_manifest"
settings="tokenizer_size tokenizer_type"
output=$tokenizer

run() {
  newaconf tokenizer --size "$tokenizer_size" --type "$tokenizer_type" ${replace:+"$replace"} \
    -- "$train_manifest" "$tokenizer"
}
