// Usage: gptq_driver TYPE ROWS COLUMNS TOKENS THREADS
// Reads a float32 matrix and TOKENS input vectors from stdin, and writes the quantized blocks to stdout.

#include <iostream>
#include <string>

#include "convert/gptq.h"
#include "ops/cpu/gram.h"

namespace runnel {
namespace {

std::vector<float> read_floats(int row_count, int column_count) {
    std::vector<float> values(size_t{1} * row_count * column_count);
    std::cin.read(reinterpret_cast<char*>(values.data()), std::ssize(std::as_bytes(std::span(values))));
    return values;
}

void write_blocks(BlockType type, int row_count, int column_count, int token_count, int thread_count) {
    const std::vector<float> weights = read_floats(row_count, column_count);
    const std::vector<float> inputs = read_floats(token_count, column_count);
    ThreadPool pool(thread_count);
    Hessian hessian{std::vector<float>(size_t{1} * column_count * column_count), token_count};
    cpu::GramAccumulator(cpu::select_kernels(), pool)
        .add_rows({inputs.data(), token_count, column_count}, {hessian.values.data(), column_count, column_count});
    std::vector<std::byte> blocks(row_count * get_stored_size(type, column_count));
    const Tensor matrix =
        make_memory_tensor("", BlockType::F32, {column_count, row_count}, std::as_bytes(std::span(weights)));
    quantize_gptq(matrix, type, hessian, pool, [](double /*fraction*/) {}, blocks.data());
    std::cout.write(reinterpret_cast<const char*>(blocks.data()), std::ssize(blocks));
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const auto parse_argument = [&](size_t index) { return std::stoi(arguments.at(index)); };
    const auto type = runnel::find_block_type(arguments.at(0));
    if (!type) return 1;
    runnel::write_blocks(*type, parse_argument(1), parse_argument(2), parse_argument(3), parse_argument(4));
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
