# shellcheck shell=bash
# Kaldi-style options, without eval: a declared variable becomes --its-name, and anything else is an error.
# It keeps to bash 3.2, which is what macOS has.

option_names=()

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# option NAME DEFAULT HELP
option() {
  option_names+=("$1")
  printf -v "$1" %s "$2"
  printf -v "default_$1" %s "$2"
  printf -v "help_$1" %s "$3"
  printf -v "given_$1" %s false
}

# given NAME: whether the command line set the option.
given() {
  local flag=given_$1
  ${!flag}
}

# default NAME VALUE: set the option, unless the command line did.
default() {
  given "$1" || printf -v "$1" %s "$2"
}

print_options() {
  local name help default
  for name in "${option_names[@]}"; do
    help=help_$name default=default_$name
    printf '  --%-15s %s%s\n' "${name//_/-}" "${!help}" "${!default:+ (default: ${!default})}"
  done
}

# parse_options ARGUMENTS...: --help calls the recipe's `usage`.
parse_options() {
  local flag value name default
  while (($#)); do
    case $1 in
      -h | --help) usage && exit 0 ;;
      --*=*) flag=${1%%=*} value=${1#*=} && shift ;;
      --*) flag=$1 value=${2:-} && shift $(($# > 1 ? 2 : 1)) ;;
      *) die "'$1' is not an option. Write --name value; --help lists the names." ;;
    esac
    name=${flag#--} && name=${name//-/_}
    [[ $name =~ ^[a-z0-9_]+$ && " ${option_names[*]} " == *" $name "* ]] ||
      die "There is no option $flag; --help lists them."
    default=default_$name
    [[ ! ${!default} =~ ^(true|false)$ || $value =~ ^(true|false)$ ]] || die "Write $flag true or $flag false."
    [[ -n $value && $value != --* ]] || die "$flag needs a value."
    printf -v "$name" %s "$value"
    printf -v "given_$name" %s true
  done
}
