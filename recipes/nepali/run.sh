#!/usr/bin/env bash
# shellcheck disable=SC2154
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=recipes/pipeline.sh
source "$here/../pipeline.sh"

description="Train a Nepali recogniser on OpenSLR 43, or on any other corpus."
declare_options openslr43 facebook/w2v-bert-2.0 exp/nepali
parse_options "$@"
# A run that began from scratch resumes so. These settings, heads and experiments are for Conformers.
if grep -qs '"pretrained model": null' "$exp_dir/run.json" || [[ $config =~ ^(scratch|cpu-hour|paper)$ ]] ||
  grep -qsE '^(encoder|frontend):' "$config" || [[ ${head:-ctc} != ctc || ${experiments:-w2v-bert} != w2v-bert ]]; then
  default pretrained none
fi
check_setup
run_stages
