# shellcheck shell=bash disable=SC2034,SC2154
# Stage 5: transcribe dev and test with each head, before and after training
inputs="dev_manifest test_manifest ported model"
output=$exp_dir/decode

run() {
  local system heads each split
  rm -f -- "$output"/*/*/{dev,test}.jsonl
  for system in "$ported" "$model"; do
    [[ -e $system ]] || continue
    heads=$(newaconf recipe heads -- "$system")
    for each in $heads; do
      for split in dev test; do
        newaconf transcribe --head "$each" -o "$output/$(basename "$system")/$each/$split.jsonl" \
          ${device:+"--device=$device"} -- "$system" "$data/$split.jsonl"
      done
    done
  done
}
