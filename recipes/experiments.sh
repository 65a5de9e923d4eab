# shellcheck shell=bash disable=SC2034,SC2086,SC2154
# The experiments of the Nwāchā Munā paper. This file is the only list of them: --help, --experiments and the rows
# of RESULTS.md all follow it. To add one, add a block.
#
#   if experiment NAME TITLE [paper CER] [reads INPUT...]; then ...; fi
#
# `paper` makes it part of `--experiments paper`, and CER is its figure in the paper's Table 7, or - if it has none.
# `reads` names what it builds on besides the data and the ported model. It works in $dir, which is experiments/NAME.
# $model_options, from pipeline.sh, start the training from the ported model with --config, --head and the tokenizer.

# train_model OPTION...: train in $dir.
train_model() {
  newaconf train --train "$data/train.jsonl" --dev "$data/dev.jsonl" --out "$dir" "${train_options[@]}" "$@"
  # Later experiments may build on this one, so they wait if --max-hours has stopped it.
  if [[ -n $max_hours ]]; then out_of_time=$(newaconf recipe info unfinished "$dir"); fi
}

# evaluate MODEL [LM]: transcribe dev and test into $dir, which finishes the experiment. Without LM, that is greedy.
# A model that an experiment has trained gets the scores for its card, and the LM too if that helps on dev.
evaluate() {
  local decoding=(--no-lm) decoded=(--greedy "$dir")
  if (($# > 1)); then decoding=(--lm "$2") decoded=(--fused "$dir" --lm "$2"); fi
  mark_unfinished
  rm -f "$dir/skipped.txt" "$dir/dev.jsonl" "$dir/test.jsonl"
  newaconf transcribe "$1" "${decoding[@]}" "$data/dev.jsonl" -o "$dir/dev.jsonl"
  newaconf transcribe "$1" "${decoding[@]}" "$data/test.jsonl" -o "$dir/test.jsonl"
  newaconf analyze "$dir/test.jsonl" -o "$dir/report.html" --train "$data/train.jsonl" --audio-dir "$data" \
    --overwrite > /dev/null
  if [[ $1 != "$exp/pretrained" ]]; then newaconf recipe bundle "$exp" "$1" "${decoded[@]}" $replace; fi
  finish
}

# Label --unlabelled with the fine-tuned model. Labels that are up to date are kept, because they could come out
# differently on another device, and training on them could then not resume.
make_pseudo_labels() {
  local current_stage=(pseudo-labels reads data/train.jsonl data/dev.jsonl data/test.jsonl
    experiments/fine-tuned/model --unlabelled writes experiments/semi-supervised/labels)
  if up_to_date; then return; fi
  mark_unfinished
  newaconf segment "$unlabelled" -o "$dir/labels/segments.jsonl" --overwrite
  newaconf pseudo-label "$exp/experiments/fine-tuned/model" "$dir/labels/segments.jsonl" -o "$dir/labels/pseudo.jsonl" \
    --exclude "$data/train.jsonl" --exclude "$data/dev.jsonl" --exclude "$data/test.jsonl" --overwrite
  finish
}

# port OPTION FOLDER: convert the model that the option names. If that is the default one and it cannot be downloaded,
# the experiment is skipped, and this returns false. Any other failure stops the recipe.
port() {
  local messages
  if given "$1"; then
    newaconf convert "${!1}" "$2" --language "$language" $replace || exit
  elif [[ ! -e $2/config.json ]] && ! messages=$(newaconf convert "${!1}" "$2" --language "$language" 2>&1); then
    printf '%s\n' "$messages" >&2
    [[ $messages == *"Cannot fetch"* ]] || exit 1
    skip "${!1} could not be downloaded; it needs the network"
    return 1
  fi
}

if experiment zero-shot "Zero-shot" paper 52.54; then
  evaluate "$exp/pretrained"
fi

if asked_for fused || asked_for semi-supervised; then experiments+=,fine-tuned; fi

if experiment fine-tuned "Fine-tuned" paper 18.72; then
  train_model "${model_options[@]}"
  evaluate "$dir/model"
fi

if experiment fused "Fine-tuned, with 5-gram" paper 19.75 reads experiments/fine-tuned/model; then
  model=$exp/experiments/fine-tuned/model
  newaconf lm "$data/train.jsonl" ${lm_text:+"$lm_text"} -o "$dir/words.arpa" --order 5 --prune 0,0,1 \
    --model "$model" --dev "$data/dev.jsonl" --exclude "$data/test.jsonl" $replace
  newaconf tune "$model" --lm "$dir/words.arpa" --dev "$data/dev.jsonl"
  evaluate "$model" "$dir/words.arpa"
fi

if experiment frozen "Encoder frozen" paper 18.77; then
  train_model "${model_options[@]}" --set freeze.encoder=true
  evaluate "$dir/model"
fi

if experiment frozen-top "Top layers only"; then
  train_model "${model_options[@]}" --set freeze.encoder=true --set freeze.except_top_layers="$top_layers" \
    --set freeze.except_subsampler=true
  evaluate "$dir/model"
fi

if experiment frozen-rnnt "RNN-T on a frozen encoder"; then
  train_model "${model_options[@]}" --set freeze.encoder=true --head rnnt
  evaluate "$dir/model"
fi

if experiment augmented "Static augmentation" paper 17.59; then
  train_model "${model_options[@]}" --set augmentation.static=true ${noise:+"--noise=$noise"}
  evaluate "$dir/model"
fi

if experiment semi-supervised "With pseudo-labels" paper 19.83 \
  reads --unlabelled experiments/fine-tuned/model experiments/semi-supervised/labels/pseudo.jsonl; then
  if [[ -z $unlabelled ]]; then
    skip "it needs --unlabelled DIR"
  else
    make_pseudo_labels
    train_model "${model_options[@]}" --train "$dir/labels/pseudo.jsonl"
    evaluate "$dir/model"
  fi
fi

if experiment whisper "Whisper" paper 18.76 reads pretrained-whisper; then
  if port whisper "$exp/pretrained-whisper"; then
    train_model --init "$exp/pretrained-whisper" --config "$whisper_config"
    evaluate "$dir/model"
  fi
fi

if experiment whisper-augmented "Whisper, dynamic augmentation" paper 17.88 reads pretrained-whisper; then
  if port whisper "$exp/pretrained-whisper"; then
    train_model --init "$exp/pretrained-whisper" --config "$whisper_config" --set augmentation.dynamic=true \
      ${noise:+"--noise=$noise"}
    evaluate "$dir/model"
  fi
fi

# This one is not in the paper. It shows what a multilingual encoder does where the others start from Nepali.
if experiment w2v-bert "w2v-BERT" paper - reads pretrained-w2v-bert; then
  if [[ $w2v_bert == none ]]; then
    skip "it needs --w2v-bert MODEL"
  elif port w2v_bert "$exp/pretrained-w2v-bert"; then
    train_model --init "$exp/pretrained-w2v-bert" --config "$w2v_bert_config"
    evaluate "$dir/model"
  fi
fi
