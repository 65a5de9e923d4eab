# shellcheck shell=bash disable=SC2034,SC2154
# Stage 2: port the pretrained model
inputs="pretrained"
settings="language"
output=$ported
if [[ $pretrained == none ]]; then unrecorded=optional; else made_once=true; fi

run() {
  if [[ $pretrained != none ]]; then
    newaconf convert --language "$language" ${replace:+"$replace"} -- "$pretrained" "$ported"
    ! grep -q '"model_type": "whisper"' "$ported/config.json" ||
      die "For a Whisper, use --experiments whisper --whisper $pretrained."
  elif [[ -e $ported ]]; then
    $overwrite || die "$exp_dir began from a pretrained model. Use another --exp-dir, or --overwrite true."
    rm -r -- "$ported"
  fi
}
