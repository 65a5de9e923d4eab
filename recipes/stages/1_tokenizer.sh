# shellcheck shell=bash disable=SC2034,SC2154
# Stage 1: learn a tokenizer from the training transcripts, unless the pretrained model's is kept
inputs="train_manifest"
settings="tokenizer_size tokenizer_type"
output=$tokenizer
made_once=true
if [[ $pretrained == none && -z $tokenizer_size ]]; then default tokenizer_type char; fi
if [[ -z $tokenizer_size$tokenizer_type ]]; then unrecorded=optional; fi

run() {
  if [[ -n $tokenizer_size$tokenizer_type ]]; then
    newaconf tokenizer --size "${tokenizer_size:=128}" --type "${tokenizer_type:=bpe}" ${replace:+"$replace"} \
      -- "$train_manifest" "$tokenizer"
  elif [[ -e $tokenizer ]]; then
    $overwrite || die "$tokenizer is not of these transcripts. To use it, give --stage 2; to drop it, --overwrite true."
    rm -- "$tokenizer"
  fi
}
