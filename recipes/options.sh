# shellcheck shell=bash disable=SC2034,SC2154
# The recipes' options, and their parser. As in Kaldi, each is a variable: --exp-dir sets $exp_dir. Nothing is eval'd.

# shellcheck source=recipes/utils.sh
source "$recipes/utils.sh"

declare_options() {
  option stage 0 "the first stage to run"
  option stop_stage 6 "the last stage to run"
  path_option corpus "" "anything that 'newaconf prepare' reads"
  path_option pretrained "" "anything that 'newaconf convert' reads, or none to train from scratch"
  option language ne "the language to keep of a multilingual pretrained model"
  option head "" "ctc, rnnt or hybrid; by default the pretrained model's own heads, or ctc"
  path_option exp_dir "" "where everything is written"
  path_option config default "a training preset or YAML file"
  option set "" "KEY=VALUE: change one training setting; may be repeated"
  option tokenizer_size "" "learn a new tokenizer of this many pieces, in place of the pretrained model's"
  option tokenizer_type "" "learn a new tokenizer of this kind: bpe, unigram or char"
  path_option lm_text "" "more text for the language model, a sentence on each line"
  path_option noise "" "a folder of recordings for augmentation to add as its noise"
  option experiments "" "paper, or names from the list above with commas between them"
  path_option unlabelled "" "a folder of untranscribed recordings, for the semi-supervised experiment"
  option top_layers 5 "the layers that frozen-top trains"
  path_option whisper openai/whisper-small "the model that the whisper experiments start from"
  path_option whisper_config default "their training preset or YAML file"
  path_option w2v_bert facebook/w2v-bert-2.0 "the encoder that the w2v-bert experiment starts from, or none"
  path_option w2v_bert_config default "its training preset or YAML file"
  option max_hours "" "stop training after this long; the same command resumes it"
  option nproc 1 "the number of training processes, with a GPU for each"
  option cmd local "local or slurm: where training and decoding run, as cmd.sh has it"
  option log_to "" "tensorboard or wandb"
  option device "" "cpu, cuda, cuda:1, ...; by default the best at hand"
  option overwrite false "replace outputs that were made from other inputs"
}

# parse_options ARGUMENT...: set the options from the command line, and check them.
parse_options() {
  local flag value
  while (($#)); do
    case $1 in
      -h | --help) usage && exit 0 ;;
      --*=*) flag=${1%%=*} value=${1#*=} && shift ;;
      --*) flag=$1 value=${2:-} && shift $(($# > 1 ? 2 : 1)) ;;
      *) die "'$1' is not an option. Write --name value; --help lists the names." ;;
    esac
    set_option "$flag" "$value"
  done
  check_options
  if given experiments; then default config paper; fi
  if given unlabelled; then default experiments semi-supervised; fi
  if [[ -n $experiments ]]; then check_experiments; fi

  # The commands are given these. $replace is --overwrite or nothing, and so is never quoted.
  replace=""
  if $overwrite; then replace=--overwrite; fi
  train_options=(--nproc "$nproc" ${log_to:+"--log-to=$log_to"} ${replace:+"$replace"})
  for value in ${assignments+"${assignments[@]}"}; do train_options+=("--set=$value"); done

  # shellcheck source=recipes/cmd.sh
  source "$recipes/cmd.sh"
  export PATH=$PATH:$recipes/../.venv/bin
  type -P newaconf > /dev/null || die "newaconf is not installed here. Activate its environment, or run 'make install' in $(dirname "$recipes")."
}

check_options() {
  [[ $stage =~ ^[0-6]$ && $stop_stage =~ ^[0-9]+$ ]] || die "--stage and --stop-stage take a number from 0 to 6."
  stop_stage=$((10#$stop_stage))
  ((stage <= stop_stage)) || die "--stop-stage $stop_stage comes before --stage $stage."
  [[ ${head:-ctc} =~ ^(ctc|rnnt|hybrid)$ ]] || die "--head takes ctc, rnnt or hybrid."
  [[ $nproc =~ ^[1-9][0-9]*$ ]] || die "--nproc takes a number of processes, such as 2."
  [[ ${max_hours:-0} =~ ^[0-9]*\.?[0-9]+([eE]-?[0-9]+)?$ ]] || die "--max-hours takes a number, such as 11.5."
  [[ $cmd =~ ^(local|slurm)$ ]] || die "--cmd takes local or slurm."
}

check_experiments() {
  local name names known
  known=$(list_experiments | cut -f 1 | xargs)
  IFS=', ' read -r -a names <<< "$experiments"
  for name in ${names+"${names[@]}"}; do
    [[ " paper $known " == *" $name "* ]] || die "There is no experiment '$name'. Choose paper, or from: $known."
  done
  if given unlabelled; then
    asked_for semi-supervised || asked_for paper ||
      die "--unlabelled is for the semi-supervised experiment. Add it to --experiments."
    [[ -e $unlabelled ]] || die "$unlabelled does not exist. Give --unlabelled a folder of recordings."
  fi
}

usage() {
  local name help default
  printf 'Usage: %s [--option value]...\n\n%s\n\nStages:\n' "$0" "$description"
  sed -n 's/^if stage \([0-9]*\) "\([^"]*\)".*/  \1: \2/p' "$recipes/pipeline.sh"
  printf '\nExperiments:\n'
  list_experiments | awk -F '\t' '{ printf "  %-18s %s\n", $1, $2 }'
  printf '\nOptions:\n'
  for name in "${option_names[@]}"; do
    help=help_$name default=default_$name
    printf '  --%-16s %s%s\n' "${name//_/-}" "${!help}" "${!default:+ (default: ${!default})}"
  done
}

# option NAME DEFAULT HELP
option() {
  option_names+=("$1")
  printf -v "kind_$1" %s option
  printf -v "help_$1" %s "$3"
  printf -v "given_$1" %s false
  default "$1" "$2"
}

# path_option NAME DEFAULT HELP: an option that may name a file or a folder. A stage then depends on its content.
path_option() {
  option "$@"
  printf -v "kind_$1" %s path-option
}

# given NAME: whether the command line set the option.
given() {
  local flag=given_$1
  ${!flag}
}

# default NAME VALUE: set the option, unless the command line did.
default() {
  printf -v "default_$1" %s "$2"
  given "$1" || printf -v "$1" %s "$2"
}

# set_option FLAG VALUE
set_option() {
  local name=${1#--} value=$2 default kind
  name=${name//-/_}
  [[ $name =~ ^[a-z0-9_]+$ && " ${option_names[*]} " == *" $name "* ]] || die "There is no option $1; --help lists them."
  default=default_$name kind=kind_$name
  [[ ! ${!default} =~ ^(true|false)$ || $value =~ ^(true|false)$ ]] || die "Write $1 true or $1 false."
  [[ -n $value && $value != --* ]] || die "$1 needs a value."
  # A command would take a path that begins with a hyphen for an option.
  if [[ ${!kind} == path-option && $value == -* ]]; then value=./$value; fi
  # --set is the one option whose values add up.
  if [[ $name == set ]]; then
    [[ $value == ?*=* ]] || die "Write --set KEY=VALUE, such as --set epochs=20."
    assignments+=("$value")
    value=${assignments[*]}
  fi
  printf -v "$name" %s "$value"
  printf -v "given_$name" %s true
}

option_names=()
assignments=()
declare_options
