# shellcheck shell=bash disable=SC2034,SC2154
# Stage 6: score the transcripts into RESULTS.md, and analyse the errors in report.html
decoded=$exp_dir/decode
inputs="decoded"
output=$exp_dir/RESULTS.md

run() {
  local best
  best=$(newaconf recipe best -- "$exp_dir")
  write_report "$best" "$exp_dir/report.html"
  newaconf recipe results -- "$exp_dir"
}
