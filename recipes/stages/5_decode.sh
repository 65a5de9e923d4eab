# shellcheck shell=bash disable=SC2034,SC2154
# Stage 5: transcribe dev and test, before and after training
inputs=(dev_manifest test_manifest ported model)
output=$exp_dir/decode

run() {
  local system split hypotheses
  for system in "$ported" "$model"; do
    for split in dev test; do
      hypotheses=$output/$(basename "$system")/$split.jsonl
      rm -f -- "$hypotheses"
      if [[ -e $system ]]; then
        newaconf transcribe -o "$hypotheses" ${device:+"--device=$device"} -- "$system" "$data/$split.jsonl"
      fi
    done
  done
}
