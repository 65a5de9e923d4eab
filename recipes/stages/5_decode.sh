# shellcheck shell=bash disable=SC2034,SC2154
# Stage 5: transcribe dev and test with each head: before training, after it, and with the 5-gram
inputs="dev_manifest test_manifest ported model lm_dir"
output=$exp_dir/decode
unrecorded=unfinished

# decode NAME MODEL [OPTION...]
decode() {
  local heads each split
  heads=$(newaconf recipe heads -- "$2")
  for each in $heads; do
    for split in dev test; do
      decoding transcribe -o "$output/$1/$each/$split.jsonl" --head "$each" "${@:3}" -- "$2" "$data/$split.jsonl"
    done
  done
}

run() {
  rm -f -- "$output"/*/*/{dev,test}.jsonl
  if [[ -e $ported ]]; then decode pretrained "$ported"; fi
  decode model "$model"
  decode fused "$model" --lm "$lm"
}
