# shellcheck shell=bash disable=SC2034,SC2154
# Stage 4: estimate a word 5-gram, and tune its fusion with each head on dev
inputs="train_manifest dev_manifest test_manifest model"
if [[ -n $lm_text ]]; then inputs+=" lm_text"; fi
output=$lm_dir
unrecorded=unfinished

run() {
  local heads each
  estimate_lm "$lm" "$model"
  heads=$(newaconf recipe heads -- "$model")
  for each in $heads; do tune_lm "$lm" "$model" --head "$each"; done
}
