// Usage: tokenizer_driver MODEL < TEXTS
//
// Each input text is its length in bytes, a newline and the bytes. Writes one line of token ids per text to stdout, and
// the seconds taken to build the tokenizer and to encode each text to stderr. Fails if a text does not round-trip,
// unless one of its bytes has no token.

#include <algorithm>
#include <chrono>
#include <format>
#include <iostream>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "tokenizer/tokenizer.h"

namespace {

template <typename Function>
auto run_timed(const Function& function) {
    const auto start = std::chrono::steady_clock::now();
    auto result = function();
    std::cerr << std::format("{}\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    return result;
}

}  // namespace

int main(int argc, char** argv) try {
    using namespace runnel;
    if (argc != 2) throw_error("usage: tokenizer_driver MODEL < TEXTS");
    std::ios::sync_with_stdio(false);
    const Checkpoint model = open_checkpoint(argv[1]);
    const Tokenizer tokenizer = run_timed([&] { return Tokenizer(model.metadata); });
    for (std::streamsize size = 0; std::cin >> size;) {
        std::string text(size, '\0');
        std::cin.ignore().read(text.data(), size);
        const std::vector<TokenId> tokens = run_timed([&] { return tokenizer.encode(text); });
        const auto has_token = [&](const char& byte) { return tokenizer.find_token({&byte, 1}).has_value(); };
        if (tokenizer.decode(tokens) != text && std::all_of(text.begin(), text.end(), has_token)) {
            throw_error("decode(encode(text)) differs from the text: {}", text);
        }
        for (const TokenId token : tokens) std::cout << token << ' ';
        std::cout << '\n';
    }
    return 0;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
