#!/usr/bin/env bash
# `make run`: runs PROMPT on Runnel's default model, or on a fallback model if the Hub denies access to the default.
#
#   scripts/first-run.sh RUNNEL PROMPT [FLAGS...]
set -e # no -u: macOS's bash treats an empty array as unbound
runnel=$1
prompt=$2
flags=("${@:3}")
fallback_model=HuggingFaceTB/SmolLM2-135M-Instruct

is_model_specified() {
    for flag in "${flags[@]}"; do
        case ${flag%%=*} in -m | --model | -hf | -hfr | --hf[-_]repo) return ;; esac
    done
    [ -n "${LLAMA_ARG_MODEL:-}${LLAMA_ARG_HF_REPO:-}" ]
}

"$runnel" run "${flags[@]}" "$prompt" && exit
if is_model_specified; then exit 1; fi

# Runs again to capture the error: capturing stderr of the first attempt would hide its progress bar.
case $(perl -e 'alarm 15; exec @ARGV' "$runnel" run "${flags[@]}" -n 0 "$prompt" 2>&1 || true) in
    *"cannot fetch LiquidAI/"*"status 40"[134]*)
        echo "Falling back to $fallback_model." >&2
        exec "$runnel" run -hf "$fallback_model" "${flags[@]}" "$prompt" ;;
    *"cannot reach"*)
        echo 'The Hub is unreachable; specify a local file: make run ARGS="-m model.gguf"' >&2 ;;
esac
exit 1
