#include <format>
#include <fstream>
#include <iostream>

#include "base/error.h"
#include "base/file.h"
#include "base/utf8.h"
#include "batch/line_reader.h"
#include "cli/commands.h"
#include "cli/compat_flags.h"
#include "frontend/console.h"
#include "frontend/model_flags.h"
#include "frontend/retrieval_flags.h"
#include "wire/embedding_json.h"

namespace runnel {
namespace {

/// Returns the next line without its LF, CRLF or CR, truncated to max_line_bytes, or nullopt at the end of the input.
std::optional<std::string> read_text_line(std::streambuf& input) {
    constexpr int eof = std::streambuf::traits_type::eof();
    if (input.sgetc() == eof) return std::nullopt;
    std::string line;
    for (int c = input.sbumpc(); c != eof && c != '\n'; c = input.sbumpc()) {
        if (c == '\r' && input.sgetc() != '\n') break;
        if (c != '\r' && line.size() < batch::max_line_bytes) line += static_cast<char>(c);
    }
    return line;
}

/// Reads about 1 MiB of lines at most. Blocks only for the first line, so that a coprocess does not deadlock.
std::vector<std::string> read_available_lines(std::streambuf& input) {
    constexpr size_t max_batch_bytes = size_t{1} << 20;
    std::vector<std::string> lines;
    for (size_t bytes = 0; bytes < max_batch_bytes && (lines.empty() || input.in_avail() > 0);) {
        std::optional<std::string> line = read_text_line(input);
        if (!line) break;
        bytes += sizeof(std::string) + line->size();
        lines.push_back(*std::move(line));
    }
    return lines;
}

void embed_lines(const Service& service, const std::vector<std::string>& lines, size_t first_index, bool has_prefix) {
    const RetrievalOptions& options = service.get_options().retrieval;
    const RetrievalSettings& settings = service.get_info().retrieval;
    const EmbedRequest request{
        .texts = {lines.begin(), lines.end()},
        .get_field_name = [=](size_t index) { return std::format("line {}", first_index + index + 1); },
        .truncate = options.truncate,
        .allows_token_embeddings = true,
        .norm = options.norm,
        .prompt = has_prefix ? std::optional<std::string_view>("") : std::nullopt};
    service.embed(request, {}, [&](size_t index, std::span<float> embeddings) {
        JsonWriter out;
        out.write_raw(std::format(R"({{"index":{},"embedding":)", first_index + index));
        settings.pooling == Pooling::None ? write_vectors(out, embeddings, settings.embedding_size)
                                          : out.write_raw(serialize_vector(embeddings));
        write_output(out.take_text() + "}\n");
    });
}

}  // namespace

int execute_embed_command(const Arguments& arguments) {
    Flags flags("embed", R"(Compute an embedding for each input line and print it as JSONL: {"index", "embedding"}.)");
    std::filesystem::path path;
    std::string prefix;
    flags.add_option("FILE", path, "text file with one input per line (default: standard input)");
    flags.add_option("--prefix TEXT", prefix, R"(text to prepend to each input, such as "query: " or "document: ")")
        .reject_repeats();
    ServiceOptions options{.log_activity = false};
    std::optional<Pooling> pooling;
    declare_retrieval_flags(flags, options.retrieval, pooling);
    const ModelFlags model_flags(flags);
    const CompatFlags compat_flags(flags);
    flags.parse(arguments);
    compat_flags.log_notice();

    std::ios::sync_with_stdio(false);  // required for in_avail() on stdin
    std::filebuf file;
    if (!path.empty() && (std::filesystem::is_directory(path) || file.open(path, std::ios::in) == nullptr)) {
        throw_error("cannot read {}", path.string());
    }
    std::streambuf& input = path.empty() ? *std::cin.rdbuf() : file;
    options.engine = model_flags.get_engine_options();
    options.engine.pooling = pooling;
    options.files = model_flags.resolve_files();
    const Service service(options);
    service.get_info().require_embeddings();

    for (size_t line_count = 0;;) {
        std::vector<std::string> lines = read_available_lines(input);
        if (lines.empty()) return 0;
        for (size_t i = 0; i < lines.size(); ++i) {
            const std::string label = std::format("line {}", line_count + i + 1);
            // Splitting at the byte 0x0A is not valid for UTF-16, which decode_text would accept.
            if (!utf8::is_valid(lines[i])) throw_error("{} is not UTF-8; convert the input to UTF-8", label);
            lines[i] = prefix + decode_text(lines[i], label);
        }
        embed_lines(service, lines, line_count, !prefix.empty());
        line_count += lines.size();
    }
}

}  // namespace runnel
