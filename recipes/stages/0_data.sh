# shellcheck shell=bash disable=SC2034,SC2154
# Stage 0: prepare the train, dev and test manifests
inputs="corpus"
output=$data

run() {
  newaconf prepare ${replace:+"$replace"} -- "$corpus" "$data"
  newaconf stats -- "$train_manifest" "$dev_manifest" "$test_manifest"
}
