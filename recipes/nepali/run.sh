#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=recipes/pipeline.sh
source "$here/../pipeline.sh"

description="Train a Nepali recogniser on OpenSLR 43, or on any other corpus."
declare_options openslr43 none exp/nepali
parse_options "$@"
check_setup
run_stages
