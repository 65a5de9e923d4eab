# shellcheck shell=bash disable=SC2154
# The commands that stages and experiments share.

# Status 3 means that the output is whole but some clips failed. They have been listed, so go on.
# Programs start through env: after `command`, bash 3.2 obeys set -e even where the status is tested.
go_on() {
  local status=0
  "$@" || status=$?
  ((status == 0 || status == 3)) || exit "$status"
}

newaconf() {
  go_on env newaconf "$@"
}

# decoding COMMAND ARGUMENT...: one that runs a model.
decoding() {
  go_on env ${decode_cmd+"${decode_cmd[@]}"} newaconf "$1" ${device:+"--device=$device"} "${@:2}"
}

# train_model FOLDER OPTION...: all training shares --max-hours, counted from the start of the first.
train_model() {
  local hours_left=""
  : "${training_began:=$SECONDS}"
  if [[ -n $max_hours ]]; then
    hours_left=$(LC_ALL=C awk "BEGIN { h = $max_hours - $((SECONDS - training_began)) / 3600; print h * (h > 0) }")
  fi
  go_on env ${train_cmd+"${train_cmd[@]}"} newaconf train --train "$train_manifest" --dev "$dev_manifest" \
    --out "$1" --nproc "$nproc" ${hours_left:+"--max-hours=$hours_left"} ${log_to:+"--log-to=$log_to"} \
    ${device:+"--device=$device"} ${replace:+"$replace"} "${@:2}"
}

# estimate_lm ARPA MODEL
estimate_lm() {
  newaconf lm -o "$1" --order 5 --prune 0,0,1 --model "$2" --dev "$dev_manifest" --exclude "$test_manifest" \
    ${replace:+"$replace"} -- "$train_manifest" ${lm_text:+"$lm_text"}
}

# tune_lm ARPA MODEL [OPTION...]
tune_lm() {
  decoding tune --lm "$1" --dev "$dev_manifest" "${@:3}" -- "$2"
}

# write_report TRANSCRIPTS REPORT
write_report() {
  newaconf analyze -o "$2" --train "$train_manifest" --audio-dir "$data" --overwrite -- "$1" > /dev/null
}

announce() {
  printf '\n%s %s\n' "$(date +%T)" "$1" >&2
}
