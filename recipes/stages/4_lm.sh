# shellcheck shell=bash disable=SC2034,SC2154
# Stage 4: estimate a word 5-gram, and tune its fusion with each head on dev
inputs="train_manifest dev_manifest test_manifest model"
if [[ -n $lm_text ]]; then inputs+=" lm_text"; fi
output=$lm_dir
unrecorded=unfinished

run() {
  local heads each
  newaconf lm -o "$lm" --order 5 --prune 0,0,1 --model "$model" --dev "$dev_manifest" \
    --exclude "$test_manifest" ${replace:+"$replace"} -- "$train_manifest" ${lm_text:+"$lm_text"}
  heads=$(newaconf recipe heads -- "$model")
  for each in $heads; do
    newaconf tune --lm "$lm" --dev "$dev_manifest" --head "$each" ${device:+"--device=$device"} -- "$model"
  done
}
