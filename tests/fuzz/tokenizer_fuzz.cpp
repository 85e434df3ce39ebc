// The input is a set of tokenizer files in the format of write_model_directory, or a tokenizer.json. The input is also
// the text to encode, because it contains every token of the vocabulary.

#include "formats/hf_tokenizer.h"
#include "formats/json_file.h"
#include "fuzz_target.h"
#include "model_files.h"
#include "tokenizer/tokenizer.h"

namespace runnel::fuzz {
namespace {

void fuzz_tokenizer(std::string_view input) {
    constexpr int embedding_row_count = 96;
    const std::filesystem::path path = write_model_directory(input, "tokenizer.json");
    const HfDirectory directory{
        .path = path, .config = read_json_file_if_present(path / "config.json"), .search_path = {path}};
    Metadata metadata;
    add_tokenizer_keys(directory, embedding_row_count, metadata);
    const Tokenizer tokenizer(metadata);
    check_round_trip(tokenizer, input);

    std::string all_pieces;  // unlike the input, not always UTF-8
    for (TokenId token = 0; token < tokenizer.size(); ++token) all_pieces += tokenizer.get_piece(token);
    check_round_trip(tokenizer, all_pieces);
}

const Target tokenizer_target("tokenizer", Target::InputFormat::Json, fuzz_tokenizer);

}  // namespace
}  // namespace runnel::fuzz
