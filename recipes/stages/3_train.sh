# shellcheck shell=bash disable=SC2034,SC2154
# Stage 3: fine-tune it, or train from scratch
inputs="train_manifest dev_manifest tokenizer ported config"
settings="head"
output=$model

run() {
  local init=""
  if [[ -e $ported ]]; then init=$ported; fi
  newaconf train --train "$train_manifest" --dev "$dev_manifest" --out "$exp_dir" \
    --tokenizer "$tokenizer" --config "$config" ${init:+"--init=$init"} ${head:+"--head=$head"} \
    ${max_hours:+"--max-hours=$max_hours"} ${device:+"--device=$device"} ${replace:+"$replace"}
}
