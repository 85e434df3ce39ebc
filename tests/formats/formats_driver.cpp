// `decode TYPE` and `encode TYPE` convert between quantized blocks and float32 values, from stdin to stdout.
// `read PATH` writes, for each tensor, a line with its name, type and shape, and then its values as float32.

#include <cstring>
#include <iostream>
#include <sstream>

#include "base/error.h"
#include "formats/checkpoint.h"

namespace {

using namespace runnel;

template <typename T>
void write_values(const std::vector<T>& values) {
    std::cout.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

void convert_blocks(bool should_decode, BlockType type) {
    std::ostringstream stream;
    stream << '.' << std::cin.rdbuf();  // the leading byte misaligns the blocks
    const std::string text = stream.str();
    const std::span<const std::byte> input = std::as_bytes(std::span(text)).subspan(1);
    const BlockInfo& block = get_block_info(type);
    std::vector<float> values(should_decode ? input.size() / block.block_bytes * block.block_size
                                            : input.size() / sizeof(float));
    if (should_decode) {
        dequantize(type, input.data(), values);
        return write_values(values);
    }
    std::memcpy(values.data(), input.data(), input.size());
    std::vector<std::byte> blocks(get_stored_size(type, std::ssize(values)));
    quantize(type, values, blocks.data());
    write_values(blocks);
}

}  // namespace

int main(int argc, char** argv) try {
    std::ios::sync_with_stdio(false);
    if (argc != 3) throw_error("expected a command and its argument");
    const std::string_view command = argv[1];
    if (command != "read") {
        convert_blocks(command == "decode", find_block_type(argv[2]).value());
        return 0;
    }
    for (const Tensor& tensor : open_checkpoint(argv[2]).tensors) {
        std::cout << tensor.name << ' ' << get_block_info(tensor.type).name << ' ' << format_shape(tensor.shape)
                  << '\n';
        write_values(tensor.to_floats());
    }
    return 0;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return dynamic_cast<const Error*>(&error) != nullptr ? 1 : 2;
}
