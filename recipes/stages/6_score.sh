# shellcheck shell=bash disable=SC2034,SC2154
# Stage 6: score the transcripts into RESULTS.md
decoded=$exp_dir/decode
inputs="decoded"
output=$exp_dir/RESULTS.md

run() {
  newaconf recipe results -- "$exp_dir"
}
