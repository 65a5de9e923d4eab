# shellcheck shell=bash disable=SC2086,SC2154
# The recipe, from a corpus to RESULTS.md. newari/run.sh and nepali/run.sh set the options and then source it.
#
# Each stage says which options and which files of the experiment it reads, and what it writes. `finish` records
# their hashes, so that a later run which skips the stage can tell whether its output is stale.
#
# options.sh declares the options. It also sets $replace, which is --overwrite or nothing, and $train_options, which
# holds --set, --nproc and their like. utils.sh defines `stage`, `finish` and the other helpers.

exp=$exp_dir
data=$exp/data

if [[ -n $experiments && $pretrained == none && ($stage -le 2 || ! -e $exp/pretrained) ]]; then
  die "The experiments fine-tune a model. Give --pretrained."
fi

if stage 0 "prepare the train, dev and test manifests" \
  reads --corpus writes data; then
  newaconf prepare "$corpus" "$data" $replace
  newaconf stats "$data/train.jsonl" "$data/dev.jsonl" "$data/test.jsonl"
  finish
fi

# A tokenizer is learnt only from scratch, or if an option asks for one.
if [[ $pretrained == none ]]; then default tokenizer_type char; fi
if given tokenizer_size; then default tokenizer_type bpe; fi
if [[ -n $tokenizer_type ]]; then default tokenizer_size 128; fi

# Stages 1 and 2 keep what is up to date. A later release might make it differently, and training could not resume.
if stage 1 "learn a tokenizer from the training transcripts, unless the pretrained model's is kept" \
  reads data/train.jsonl --tokenizer-size --tokenizer-type writes ${tokenizer_type:+tokenizer.model} &&
  ! up_to_date; then
  if [[ -n $tokenizer_type ]]; then
    newaconf tokenizer "$data/train.jsonl" "$exp/tokenizer.model" \
      --size "$tokenizer_size" --type "$tokenizer_type" $replace
  else
    discard "$exp/tokenizer.model" "$exp/tokenizer.model is not of these transcripts. To use it, give --stage 2."
  fi
  finish
fi

# From scratch, stage 2 writes nothing.
ported=pretrained
if [[ $pretrained == none ]]; then ported=""; fi

if stage 2 "port the pretrained model" \
  reads --pretrained --language writes $ported; then
  if [[ $pretrained == none ]]; then
    discard "$exp/pretrained" "$exp began from a pretrained model. To keep it, use another --exp-dir."
    finish
  elif ! up_to_date; then
    newaconf convert "$pretrained" "$exp/pretrained" --language "$language" $replace
    pretrained_heads=$(newaconf recipe info heads "$exp/pretrained")
    [[ $pretrained_heads != whisper ]] || die "For a Whisper, use --experiments whisper --whisper $pretrained."
    finish
  fi
fi

# Training starts from whatever stages 1 and 2 have left.
model_options=(--config "$config" ${head:+"--head=$head"})
if [[ -e $exp/tokenizer.model ]]; then model_options+=(--tokenizer "$exp/tokenizer.model"); fi
if [[ -e $exp/pretrained ]]; then model_options+=(--init "$exp/pretrained"); fi

# With --experiments, those of the paper take the place of stages 3 to 6.
if [[ -n $experiments ]] && ((stop_stage >= 3)); then
  mkdir -p "$exp/experiments"
  list_experiments > "$exp/experiments/index.tsv"
  # shellcheck source=recipes/experiments.sh
  source "$recipes/experiments.sh"
  newaconf results "$exp" --experiments
  exit
fi

if stage 3 "fine-tune it, or train from scratch" \
  reads data/train.jsonl data/dev.jsonl tokenizer.model pretrained --config --set --head --noise writes model; then
  newaconf train --train "$data/train.jsonl" --dev "$data/dev.jsonl" --out "$exp" \
    "${model_options[@]}" "${train_options[@]}" ${noise:+"--noise=$noise"}
  finish
fi

if stage 4 "estimate a word 5-gram, and tune its fusion with each head on dev" \
  reads data/train.jsonl data/dev.jsonl data/test.jsonl model --lm-text writes lm; then
  mark_unfinished
  newaconf lm "$data/train.jsonl" ${lm_text:+"$lm_text"} -o "$exp/lm/words.arpa" --order 5 --prune 0,0,1 \
    --model "$exp/model" --dev "$data/dev.jsonl" --exclude "$data/test.jsonl" $replace
  model_heads=$(newaconf recipe info heads "$exp/model")
  for each_head in $model_heads; do
    newaconf tune "$exp/model" --head "$each_head" --lm "$exp/lm/words.arpa" --dev "$data/dev.jsonl"
  done
  finish
fi

if stage 5 "transcribe dev and test before training, after it, and with the 5-gram, and bundle the model" \
  reads data/dev.jsonl data/test.jsonl pretrained model lm writes decode; then
  mark_unfinished
  rm -f "$exp"/decode/*/*/{dev,test}.jsonl
  # Finding the heads loads the model, so it is not done again if stage 2 or 4 has just done it.
  model_heads=${model_heads-$(newaconf recipe info heads "$exp/model")}
  pretrained_heads=${pretrained_heads-$(newaconf recipe info heads "$exp/pretrained")}
  for split in dev test; do
    for each_head in $pretrained_heads; do
      newaconf transcribe "$exp/pretrained" "$data/$split.jsonl" --head "$each_head" --no-lm \
        -o "$exp/decode/pretrained/$each_head/$split.jsonl"
    done
    for each_head in $model_heads; do
      newaconf transcribe "$exp/model" "$data/$split.jsonl" --head "$each_head" --no-lm \
        -o "$exp/decode/model/$each_head/$split.jsonl"
      newaconf transcribe "$exp/model" "$data/$split.jsonl" --head "$each_head" --lm "$exp/lm/words.arpa" \
        -o "$exp/decode/fused/$each_head/$split.jsonl"
    done
  done
  # The model folder gets these scores for its card, and the 5-gram too if that helps on dev.
  newaconf recipe bundle "$exp" "$exp/model" --greedy "$exp/decode/model" --fused "$exp/decode/fused" \
    --lm "$exp/lm/words.arpa" $replace
  finish
fi

if stage 6 "score the transcripts into RESULTS.md, and analyse the errors in report.html"; then
  newaconf results "$exp"
fi
