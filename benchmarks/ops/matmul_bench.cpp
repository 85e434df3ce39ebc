// Benchmarks single-threaded matmul for each weight type, with the instruction set that RUNNEL_ISA names.

#include <random>
#include <vector>

#include <benchmark/benchmark.h>

#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

constexpr int input_size = 2048;
constexpr int output_size = 512;  // the weights stay in cache, so the benchmark is compute-bound

void run_matmul(benchmark::State& state, BlockType type) {
    const int row_count = static_cast<int>(state.range());
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
    std::normal_distribution<float> normal;
    std::vector<float> values(size_t{output_size} * input_size);
    for (float& value : values) value = normal(random);
    CpuBackend backend(1, cpu::select_kernels());
    const Tensor floats =
        make_memory_tensor("", BlockType::F32, {input_size, output_size}, std::as_bytes(std::span(values)));
    const Matrix matrix = backend.load_matrix(convert_type(floats, type));
    std::vector<float> out(size_t{output_size} * row_count);
    while (state.KeepRunning()) {
        backend.project(ConstRows{values.data(), row_count, input_size},
                        {{matrix, {out.data(), row_count, output_size}}});
    }
    state.counters["MAC"] = {1.0 * row_count * input_size * output_size, benchmark::Counter::kIsIterationInvariantRate};
}

void add_row_counts(benchmark::internal::Benchmark* benchmark) {
    for (const int row_count : {1, 2, 3, 4, 5, 8, 16, 96}) benchmark->Arg(row_count);
}

BENCHMARK_CAPTURE(run_matmul, Q4_0, BlockType::Q4_0)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, Q5_0, BlockType::Q5_0)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, Q8_0, BlockType::Q8_0)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, Q4_K, BlockType::Q4_K)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, Q6_K, BlockType::Q6_K)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, F16, BlockType::F16)->Apply(add_row_counts);
BENCHMARK_CAPTURE(run_matmul, F32, BlockType::F32)->Apply(add_row_counts);

}  // namespace
}  // namespace runnel
