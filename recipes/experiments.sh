# shellcheck shell=bash disable=SC2034,SC2154
# The experiments of the Nwāchā Munā paper. With --experiments they take the place of stages 3 to 6.
#
# Each is a function that works in its own `folder`, and ends by decoding. What it was made from is recorded
# there, so that RESULTS.md never shows a row whose data or model has changed since.

paper_experiments="zero-shot fine-tuned fused frozen augmented semi-supervised whisper whisper-augmented w2v-bert"
all_experiments="zero-shot fine-tuned fused frozen frozen-top frozen-rnnt augmented semi-supervised"
all_experiments+=" whisper whisper-augmented w2v-bert"

experiment_zero_shot() {
  evaluate "$ported"
}

experiment_fine_tuned() {
  fine_tune
}

experiment_fused() {
  estimate_lm "$folder/words.arpa" "$baseline"
  tune_lm "$folder/words.arpa" "$baseline"
  evaluate "$baseline" --lm "$folder/words.arpa"
}

experiment_frozen() {
  fine_tune --set freeze.encoder=true
}

experiment_frozen_top() {
  fine_tune --set freeze.encoder=true --set freeze.except_top_layers="$top_layers" --set freeze.except_subsampler=true
}

experiment_frozen_rnnt() {
  fine_tune --set freeze.encoder=true --head rnnt
}

experiment_augmented() {
  fine_tune --set augmentation.static=true ${noise:+"--noise=$noise"}
}

experiment_semi_supervised() {
  if [[ -z $unlabelled ]]; then
    skip "it needs --unlabelled DIR"
    return
  fi
  # Written once: labels made again on another device could differ, and the training would not resume.
  if $overwrite || ! is_fresh "$folder/labels" "$unlabelled" "$baseline"; then
    newaconf segment -o "$folder/labels/segments.jsonl" --overwrite -- "$unlabelled"
    decoding pseudo-label -o "$folder/labels/pseudo.jsonl" --overwrite --exclude "$train_manifest" \
      --exclude "$dev_manifest" --exclude "$test_manifest" -- "$baseline" "$folder/labels/segments.jsonl"
    record "$folder/labels" "$unlabelled" "$baseline"
  fi
  also_made_from=("$unlabelled" "$baseline" "$folder/labels/pseudo.jsonl")
  fine_tune --train "$folder/labels/pseudo.jsonl"
}

experiment_whisper() {
  fine_tune_other whisper --config "$whisper_config"
}

experiment_whisper_augmented() {
  fine_tune_other whisper --config "$whisper_config" --set augmentation.dynamic=true ${noise:+"--noise=$noise"}
}

# Not the paper's: it shows what a multilingual encoder does where the others start from Nepali.
experiment_w2v_bert() {
  if [[ $w2v_bert == none ]]; then
    skip "it needs --w2v-bert MODEL"
  else
    fine_tune_other w2v_bert --config "$w2v_bert_config"
  fi
}

# fine_tune [OPTION...]
fine_tune() {
  train_model "$folder" --init "$ported" --config "$config" ${head:+"--head=$head"} \
    ${new_tokenizer:+"--tokenizer=$new_tokenizer"} "$@"
  evaluate "$folder/model"
}

# fine_tune_other NAME [OPTION...]: from the model that the option NAME gives, in place of --pretrained.
fine_tune_other() {
  local error source=${!1} start=$exp_dir/pretrained-${1//_/-}
  if given "$1"; then
    newaconf convert --language "$language" ${replace:+"$replace"} -- "$source" "$start"
  elif [[ ! -e $start/config.json ]] && ! error=$(env newaconf convert --language "$language" -- "$source" "$start" 2>&1); then
    [[ $error == *"Cannot fetch"* ]] || die "${error##*error: }"
    skip "$source could not be downloaded; it needs the network"
    return
  fi
  also_made_from=("$start")
  train_model "$folder" --init "$start" "${@:2}"
  evaluate "$folder/model"
}

# evaluate MODEL [OPTION...]
evaluate() {
  local split
  rm -f -- "$folder/skipped.txt" "$folder/sources.json" "$folder"/{dev,test}.jsonl
  for split in dev test; do
    decoding transcribe -o "$folder/$split.jsonl" "${@:2}" -- "$1" "$data/$split.jsonl"
  done
  write_report "$folder/test.jsonl" "$folder/report.html"
  record "$folder" "$1" "$ported" ${new_tokenizer:+"$new_tokenizer"} ${also_made_from+"${also_made_from[@]}"}
}

skip() {
  printf 'warning: skipping %s: %s.\n' "$name" "$1" >&2
  mkdir -p -- "$folder"
  printf '%s\n' "$1" > "$folder/skipped.txt"
}

# record|is_fresh FOLDER SOURCE...: the three manifests count as sources too.
record() {
  newaconf recipe sources record -- "$@" "$train_manifest" "$dev_manifest" "$test_manifest"
}

is_fresh() {
  env newaconf recipe sources check -- "$@" "$train_manifest" "$dev_manifest" "$test_manifest"
}

# Set `chosen` to the names that --experiments asks for, and those that they build on.
choose_experiments() {
  local name names
  chosen=" "
  if given experiments; then default config paper; fi
  IFS=', ' read -r -a names <<< "$experiments"
  for name in ${names+"${names[@]}"}; do
    case $name in
      paper) chosen+="$paper_experiments " ;;
      fused | semi-supervised) chosen+="fine-tuned $name " ;;
      *)
        [[ " $all_experiments " == *" $name "* ]] || die "There is no experiment '$name'. Choose paper, or from: $all_experiments."
        chosen+="$name "
        ;;
    esac
  done
  [[ $pretrained != none || ($stage -gt 2 && -e $exp_dir/pretrained) ]] || die "The experiments fine-tune a model. Give --pretrained."
  [[ -z $unlabelled || $chosen == *" semi-supervised "* ]] || die "--unlabelled is for the semi-supervised experiment. Add it to --experiments."
  [[ -z $unlabelled || -e $unlabelled ]] || die "$unlabelled does not exist. Give --unlabelled a folder of recordings."
}

run_experiments() {
  local name folder also_made_from baseline=$exp_dir/experiments/fine-tuned/model
  if $overwrite; then rm -f -- "$exp_dir/RESULTS.md"; fi
  for name in $all_experiments; do
    [[ $chosen == *" $name "* ]] || continue
    announce "Experiment $name"
    folder=$exp_dir/experiments/$name also_made_from=()
    "experiment_${name//-/_}"
    # Out of time. The later ones may build on this one, so they wait until it is finished.
    if grep -qs '"finished": false' "$folder/summary.json"; then break; fi
  done
  newaconf recipe experiments -- "$exp_dir"
}
