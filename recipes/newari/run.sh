#!/usr/bin/env bash
# shellcheck disable=SC2154
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=recipes/pipeline.sh
source "$here/../pipeline.sh"

description="Fine-tune a Nepali model on Nwāchā Munā, five hours of Nepal Bhasha (Newari)."
declare_options ilprl-docse/Nwacha_Muna_A_Newari_ASR_Dataset \
  ai4bharat/indicconformer_stt_ne_hybrid_ctc_rnnt_large exp/newari
option demo false "run in minutes and offline, on a small synthetic corpus"
parse_options "$@"
check_setup

if $demo; then
  default exp_dir exp/demo
  default corpus "$here/demo/newari"
  default config "$here/conf/demo.yaml"
  default pretrained "$exp_dir/source/model"
  if ! given pretrained && ((stage <= 2 && 10#$stop_stage >= 2)); then
    echo "Pre-training the demo's source model, on another voice and other sentences." >&2
    bash "$here/../nepali/run.sh" --corpus "$here/demo/nepali" --config "$here/conf/demo_source.yaml" \
      --pretrained none --exp-dir "$exp_dir/source" --tokenizer-size 64 --stop-stage 3 --overwrite "$overwrite" \
      ${device:+"--device=$device"}
  fi
  default top_layers 2
  default unlabelled "$here/demo/nepali"
  default w2v_bert none
  default whisper openai/whisper-tiny
  default whisper_config "$here/conf/demo_whisper.yaml"
fi

run_stages
