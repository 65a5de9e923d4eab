# shellcheck shell=bash disable=SC2034,SC2154
# Stage 3: fine-tune it, or train from scratch
inputs="train_manifest dev_manifest tokenizer ported config"
if [[ -n $noise ]]; then inputs+=" noise"; fi
settings="head"
output=$model

run() {
  local init=""
  if [[ -e $ported ]]; then init=$ported; fi
  train_model "$exp_dir" --config "$config" ${init:+"--init=$init"} ${new_tokenizer:+"--tokenizer=$new_tokenizer"} \
    ${head:+"--head=$head"} ${noise:+"--noise=$noise"}
}
