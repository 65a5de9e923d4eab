# shellcheck shell=bash disable=SC2154
# What pipeline.sh and experiments.sh are written with: stages, experiments, and the way that a command is started.
# Like every script here, it keeps to bash 3.2, which is what macOS has.

# Whether --max-hours has stopped an experiment's training, after which no other experiment starts.
out_of_time=false

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# newaconf COMMAND ARGUMENT...: run the command. One that runs a model gets --device and its launcher from cmd.sh.
# Status 3 means that the output is whole but some clips failed. They have been listed, so that counts as success.
newaconf() {
  local status=0 line=(newaconf "$@")
  case $1 in
    train)
      line=(${train_cmd+"${train_cmd[@]}"} "${line[@]}" ${device:+"--device=$device"})
      # All the training of a run shares --max-hours, which is counted from the start of the first.
      : "${training_began:=$SECONDS}"
      if [[ -n $max_hours ]]; then line+=(--max-hours "$(hours_left)"); fi
      ;;
    tune | transcribe | pseudo-label)
      line=(${decode_cmd+"${decode_cmd[@]}"} "${line[@]}" ${device:+"--device=$device"})
      # Published scores have to reproduce, so no speed is bought with precision. tune never does that.
      if [[ $1 != tune ]]; then line+=(--precision=reference); fi
      ;;
  esac
  # This is `env` and not `command`, after which bash 3.2 obeys set -e even where the status is tested.
  env "${line[@]}" || status=$?
  return $((status == 3 ? 0 : status))
}

hours_left() {
  LC_ALL=C awk "BEGIN { h = $max_hours - $((SECONDS - training_began)) / 3600; print h * (h > 0) }"
}

# stage NUMBER TITLE [reads INPUT...] [writes OUTPUT]: whether the stage is to run.
# An input is an --option, or a path within the experiment, as the output is.
# If the stage comes before --stage and its output is stale, the recipe stops.
stage() {
  current_stage=("$1" "${@:3}")
  if (($1 < stage)); then bookkeep check || exit; fi
  ((stage <= $1 && $1 <= stop_stage)) && announce "Stage $1: $2"
}

# announce TITLE: say what starts now. With --overwrite true it may replace what RESULTS.md rests on, so that goes.
announce() {
  printf '\n%s %s\n' "$(date +%T)" "$1" >&2
  if $overwrite; then rm -f "$exp_dir/RESULTS.md"; fi
}

# Whether the current stage was made from the inputs that it has now, so that its output can be kept.
up_to_date() {
  ! $overwrite && bookkeep up-to-date && echo "Keeping what an earlier run made." >&2
}

# A stage that writes its output with several commands calls this first, so that half of it never passes for all.
mark_unfinished() {
  bookkeep unfinished
}

# Record what the current stage was made from.
finish() {
  bookkeep finish
}

# bookkeep ACTION: describe the current stage to newaconf/experiments/stages.py.
# An option that is left out is not compared with the record, so the stage stays as it was made.
bookkeep() {
  local word role name kind arguments=("$1" "$exp_dir" "${current_stage[0]}")
  for word in "${current_stage[@]:1}"; do
    case $word in
      reads | writes) role=$word ;;
      --*)
        name=${word#--} && name=${name//-/_} && kind=kind_$name
        if [[ $1 == finish ]] || given "$name"; then arguments+=("--${!kind}=$name=${!name}"); fi
        ;;
      *) arguments+=("--$role=$word") ;;
    esac
  done
  newaconf recipe stage "${arguments[@]}"
}

# discard PATH MESSAGE: remove an earlier output that this run has no use for, but only with --overwrite true.
discard() {
  if [[ ! -e $1 ]]; then return; fi
  $overwrite || die "$2 To drop it, give --overwrite true."
  rm -r "$1"
}

# experiment NAME TITLE [paper CER] [reads INPUT...]: whether the experiment is to run. It is a stage with a name.
experiment() {
  local name=$1 is_chosen=false
  if asked_for "$name"; then is_chosen=true; fi
  shift 2
  if [[ ${1:-} == paper ]]; then
    if asked_for paper; then is_chosen=true; fi
    shift 2
  fi
  if ! $is_chosen || $out_of_time; then return 1; fi
  dir=$exp_dir/experiments/$name
  current_stage=("$name" reads data/train.jsonl data/dev.jsonl data/test.jsonl tokenizer.model pretrained
    "experiments/$name/model" "$@" writes "experiments/$name/test.jsonl")
  announce "Experiment $name"
}

# asked_for NAME: whether --experiments has this name.
asked_for() {
  [[ ,${experiments// /,}, == *,"$1",* ]]
}

# skip REASON: leave the current experiment out. RESULTS.md gives the reason.
skip() {
  printf 'warning: skipping %s: %s.\n' "${current_stage[0]}" "$1" >&2
  mkdir -p "$dir"
  printf '%s\n' "$1" > "$dir/skipped.txt"
}

# Print the name, the title and the paper's CER of each experiment, with tabs between them. None of them is run.
list_experiments() (
  # shellcheck disable=SC2329
  experiment() {
    if [[ ${3:-} == paper ]]; then printf '%s\t%s\t%s\n' "$1" "$2" "$4"; else printf '%s\t%s\t-\n' "$1" "$2"; fi
    return 1
  }
  # shellcheck source=recipes/experiments.sh
  source "$recipes/experiments.sh"
)
