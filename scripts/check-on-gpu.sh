#!/usr/bin/env bash
# Checks and times the CUDA backend, from the unpacked archive of make-gpu-bundle.sh. The host needs the NVIDIA driver,
# cuBLASLt, compute-sanitizer, and Python with NumPy and Pillow, but no compiler or network.
#
#   gpu-bundle/check-on-gpu.sh SHARED_DIRECTORY [operations] [sanitizer] [acceptance] [timing] [scaling]
#
# SHARED_DIRECTORY holds the acceptance suites' tools/, data/ and models/. All steps run by default, also after a
# failure. Logs and the generated models go to the bundle's directory.
set -uo pipefail
shared_directory=$(realpath "${1:?expected the directory of the acceptance suites}")
shift
cd "$(dirname "$0")" || exit
export PATH=$PWD/bin:$PATH:/usr/local/cuda/bin
export LD_LIBRARY_PATH=$PWD/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64
export PYTHONPATH=$PWD/python:$shared_directory/tools PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 RUNNEL_TEST_GPU=1

# Runs the command with each line of standard input as further arguments, all at once. Fails if any run fails.
run_concurrently() {
    xargs --max-lines=1 --max-procs=0 "$@"
}

run_operations() {
    ops_test --gtest_brief=1 --gtest_filter='*/gpu'
}

run_sanitizer() {
    # ReleasedGpuMemory reads the GPU's free memory, which the concurrent runs change.
    local excluded_tests='*InvariantToChunkSize*:*InvariantToKeySplitting*:*ReleasedGpuMemory*'
    printf "%s ops_test --gtest_brief=1 --gtest_filter=*/gpu-$excluded_tests\n" memcheck racecheck synccheck |
        run_concurrently compute-sanitizer --error-exitcode 1 --tool
}

run_acceptance() {
    # Runnel falls back to the CPU, where the suites would pass too.
    runnel run -ngl 99 -m "$shared_directory/models/toy-vl/toy-vl-F16.gguf" -n 1 Hi < /dev/null 2>&1 |
        grep 'using the GPU' || return
    # The dspark suite compares a cache hit with a cold prefill, which are bit-identical only with --gpu-exact.
    run_concurrently python3 -m accept --server <<< "'runnel serve -ngl 99' text vision
'runnel serve -ngl 99' cache enforced
'runnel serve -ngl 99 --spec-fixed --no-cache-prompt' dspark
'runnel serve -ngl 99 --spec-fixed --gpu-exact' dspark
'runnel serve -ngl 99 --gpu-exact' exact
'runnel serve -ngl 99 --gpu-exact' lfm3 retrieval scoring"
}

generate_models() {
    local name
    mkdir -p models
    for name in 1.2B-F16 1.2B-Q4_0 dspark-1.2B-F16 dspark-1.2B-Q4_0 mmproj-3B-F16; do
        [ -e "models/$name.gguf" ] || echo "${name%-*} ${name##*-} models/$name.gguf"
    done | run_concurrently --no-run-if-empty python3 -m synth
}

run_timing() {
    generate_models && python3 -m race_gpu --server "runnel serve --spec-fixed" --model-directory models
}

# Times the host's CPU.
run_scaling() {
    local thread_count
    generate_models || return
    for thread_count in 4 8 16; do
        runnel bench -m models/1.2B-Q4_0.gguf -ngl 0 -t $thread_count -r 3 -n 32 || return
    done
}

mkdir -p logs
[ $# -gt 0 ] || set -- operations sanitizer acceptance timing scaling
exit_status=0
for step; do
    start_seconds=$SECONDS
    if "run_$step" > "logs/$step" 2>&1; then outcome=passed; else outcome=FAILED exit_status=1; fi
    tail -n 30 "logs/$step"
    echo "== $step: $outcome in $((SECONDS - start_seconds)) s"
done
exit $exit_status
