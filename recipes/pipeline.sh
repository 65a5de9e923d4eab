# shellcheck shell=bash disable=SC2154
# What every recipe shares: its options, and the running of stages/ in order.
#
# A stage script names its `output`, lists the variables that are its `inputs` and `settings`, and defines `run`.
# These are recorded when it runs, so that a later run which skips the stage can tell if its output is stale.
# What is `made_once` is kept while it is not stale: a later release may make it otherwise, and training must resume.

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=recipes/options.sh
source "$recipes/options.sh"
# shellcheck source=recipes/commands.sh
source "$recipes/commands.sh"
# shellcheck source=recipes/experiments.sh
source "$recipes/experiments.sh"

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
  option tokenizer_size "" "learn a new tokenizer of this many pieces, in place of the pretrained model's"
  option tokenizer_type "" "learn a new tokenizer of this kind: bpe, unigram or char"
  option lm_text "" "more text for the language model, a sentence on each line"
  option noise "" "a folder of recordings for augmentation to add as its noise"
  option experiments "" "paper, or some of: ${all_experiments// /,}"
  option unlabelled "" "a folder of untranscribed recordings, for the semi-supervised experiment"
  option top_layers 5 "the layers that frozen-top trains"
  option whisper openai/whisper-small "the model that the whisper experiments start from"
  option whisper_config default "their training preset or YAML file"
  option w2v_bert facebook/w2v-bert-2.0 "the encoder that the w2v-bert experiment starts from, or none"
  option w2v_bert_config default "its training preset or YAML file"
  option max_hours "" "stop training after this long; the same command resumes it"
  option nproc 1 "the number of training processes, with a GPU for each"
  option cmd local "local or slurm: where training and decoding run, as cmd.sh has it"
  option log_to "" "tensorboard or wandb"
  option device "" "cpu, cuda, cuda:1, ...; by default the best at hand"
  option overwrite false "replace outputs that were made from other inputs"
}

usage() {
  printf 'Usage: %s [--option value]...\n\n%s\n\nStages:\n' "$0" "$description"
  sed -n 's/^# Stage /  /p' "$recipes"/stages/*.sh
  printf '\nOptions:\n'
  print_options
}

check_setup() {
  [[ $stage =~ ^[0-6]$ && $stop_stage =~ ^[0-9]+$ ]] || die "--stage and --stop-stage take a number from 0 to 6."
  ((stage <= 10#$stop_stage)) || die "--stop-stage $stop_stage comes before --stage $stage."
  [[ ${head:-ctc} =~ ^(ctc|rnnt|hybrid)$ ]] || die "--head takes ctc, rnnt or hybrid."
  [[ $nproc =~ ^[1-9][0-9]*$ ]] || die "--nproc takes a number of processes, such as 2."
  [[ ${max_hours:-0} =~ ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$ ]] || die "--max-hours takes a number, such as 11.5."
  [[ $cmd =~ ^(local|slurm)$ ]] || die "--cmd takes local or slurm."
  # shellcheck source=recipes/cmd.sh
  source "$recipes/cmd.sh"
  if [[ -n $unlabelled ]]; then default experiments semi-supervised; fi
  if [[ -n $experiments ]]; then choose_experiments; fi
  export PATH=$PATH:$recipes/../.venv/bin
  type -P newaconf > /dev/null || die "newaconf is not installed. Run 'make install' in $(dirname "$recipes")."
}

# shellcheck disable=SC2034
name_outputs() {
  data=$exp_dir/data
  train_manifest=$data/train.jsonl dev_manifest=$data/dev.jsonl test_manifest=$data/test.jsonl
  tokenizer=$exp_dir/tokenizer.model new_tokenizer=""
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

# made_already NUMBER: whether the stage's output was made from these inputs.
made_already() {
  [[ -e $output ]] && ! $overwrite && (unrecorded=unfinished && bookkeep check "$1" 2> /dev/null)
}

run_stages() {
  local script number
  name_outputs
  for script in "$recipes"/stages/*.sh; do
    number=$(basename "$script") && number=${number%%_*}
    if ((number == 3)) && [[ -e $tokenizer ]]; then new_tokenizer=$tokenizer; fi
    if [[ -n $experiments ]] && ((number == 3)); then
      if ((10#$stop_stage >= 3)); then run_experiments; fi
      return
    fi
    settings="" unrecorded=exists made_once=false
    # shellcheck source=/dev/null
    source "$script"
    if ((number < stage)); then
      bookkeep check "$number"
    elif ((number <= 10#$stop_stage)); then
      announce "$(sed -n 's/^# Stage/Stage/p' "$script")"
      if $made_once && made_already "$number"; then
        echo "Keeping $output." >&2
        continue
      fi
      if $overwrite; then rm -f -- "$exp_dir/RESULTS.md"; fi
      if [[ $unrecorded == unfinished ]]; then rm -f -- "$exp_dir/stages/$number.json" "$exp_dir/RESULTS.md"; fi
      run
      bookkeep record "$number"
    fi
  done
}
