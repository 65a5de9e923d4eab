# shellcheck shell=bash disable=SC2154
# What every recipe shares: its options, and the running of stages/ in order.
#
# A stage script names its `output`, lists the variables that are its `inputs` and `settings`, and defines `run`.
# These are recorded when it runs, so that a later run which skips the stage can tell if its output is stale.

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=recipes/options.sh
source "$recipes/options.sh"

# declare_options CORPUS PRETRAINED EXP_DIR: a recipe's own defaults.
declare_options() {
  option stage 0 "the first stage to run"
  option stop_stage 6 "the last stage to run"
  option corpus "$1" "anything that 'newaconf prepare' reads"
  option pretrained "$2" "anything that 'newaconf convert' reads, or none to train from scratch"
  option language ne "the language to keep of a multilingual pretrained model"
  option head "" "ctc, rnnt or hybrid; by default the pretrained model's own heads, or ctc"
  option exp_dir "$3" "where everything is written"
  option config default "a training preset or YAML file"
  option tokenizer_size 128 "the number of pieces"
  option tokenizer_type bpe "bpe or unigram"
  option lm_text "" "more text for the language model, a sentence on each line"
  option max_hours "" "stop training after this long; the same command resumes it"
  option device "" "cpu, cuda, cuda:1, ...; by default the best at hand"
  option overwrite false "replace outputs that were made from other inputs"
}

usage() {
  printf 'Usage: %s [--option value]...\n\n%s\n\nStages:\n' "$0" "$description"
  sed -n 's/^# Stage /  /p' "$recipes"/stages/*.sh
  printf '\nOptions:\n'
  print_options
}

# Status 3 means that the output is whole but some clips failed. They have been listed, so go on.
newaconf() {
  local status=0
  command newaconf "$@" || status=$?
  ((status == 0 || status == 3)) || exit "$status"
}

check_setup() {
  [[ $stage =~ ^[0-6]$ && $stop_stage =~ ^[0-9]+$ ]] || die "--stage and --stop-stage take a number from 0 to 6."
  ((stage <= 10#$stop_stage)) || die "--stop-stage $stop_stage comes before --stage $stage."
  [[ ${head:-ctc} =~ ^(ctc|rnnt|hybrid)$ ]] || die "--head takes ctc, rnnt or hybrid."
  export PATH=$PATH:$recipes/../.venv/bin
  type -P newaconf > /dev/null || die "newaconf is not installed. Run 'make install' in $(dirname "$recipes")."
}

# shellcheck disable=SC2034
name_outputs() {
  data=$exp_dir/data
  train_manifest=$data/train.jsonl dev_manifest=$data/dev.jsonl test_manifest=$data/test.jsonl
  tokenizer=$exp_dir/tokenizer.model
  ported=$exp_dir/pretrained
  model=$exp_dir/model
  lm_dir=$exp_dir/lm
  lm=$lm_dir/words.arpa
  replace=""
  if $overwrite; then replace=--overwrite; fi
}

# bookkeep record|check NUMBER. An option that is not given leaves a skipped stage as it was made.
bookkeep() {
  local name kind arguments=("--unrecorded=$unrecorded")
  for name in $inputs $settings; do
    if [[ " $inputs " == *" $name "* ]]; then kind=input; else kind=setting; fi
    if [[ $1 == record || " ${option_names[*]} " != *" $name "* ]] || given "$name"; then
      arguments+=("--$kind=$name=${!name}")
    fi
  done
  newaconf recipe stage "${arguments[@]}" -- "$1" "$exp_dir" "$2" "$output"
}

run_stages() {
  local script number
  name_outputs
  for script in "$recipes"/stages/*.sh; do
    number=$(basename "$script") && number=${number%%_*}
    settings="" unrecorded=exists
    # shellcheck source=/dev/null
    source "$script"
    if ((number < stage)); then
      bookkeep check "$number"
    elif ((number <= 10#$stop_stage)); then
      printf '\n%s %s\n' "$(date +%T)" "$(sed -n 's/^# Stage/Stage/p' "$script")" >&2
      if $overwrite; then rm -f -- "$exp_dir/RESULTS.md"; fi
      if [[ $unrecorded == unfinished ]]; then rm -f -- "$exp_dir/stages/$number.json" "$exp_dir/RESULTS.md"; fi
      run
      bookkeep record "$number"
    fi
  done
}
