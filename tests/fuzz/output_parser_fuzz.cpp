// The input is one byte of option flags followed by model output. Parsing it at once and byte by byte must give the
// same result, with valid UTF-8 and valid JSON arguments.

#include <limits>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/utf8.h"
#include "chat/chat_format.h"
#include "chat/output_parser.h"
#include "fuzz_target.h"

namespace runnel::fuzz {
namespace {

OutputDelta parse_in_chunks(const ChatFormat& format, const OutputParserOptions& options, std::string_view output,
                            size_t chunk_size) {
    OutputParser parser(format, options);
    OutputDelta result;
    const auto add_delta = [&result](const OutputDelta& delta) {
        expect(utf8::is_valid(delta.content) && utf8::is_valid(delta.reasoning), "a delta is not UTF-8");
        result += delta;
    };
    for (size_t offset = 0; offset < output.size(); offset += chunk_size)
        add_delta(parser.feed(output.substr(offset, chunk_size)));
    add_delta(parser.finish());
    return result;
}

void fuzz_output_parser(std::string_view input) {
    if (input.empty()) return;
    const auto flags = static_cast<uint8_t>(input[0]);
    OutputParserOptions options{.single_call = (flags & 1) != 0,
                                .in_reasoning = (flags & 2) != 0,
                                .continues_prefill = (flags & 4) != 0,
                                .reasoning_format = static_cast<ReasoningFormat>((flags >> 4 & 3) % 3),
                                .streams_calls = (flags & 128) != 0};
    static const Json schema = parse_json(R"({"properties": {"any": {}, "n": {"type": "integer"}}})", "the schema");
    static const std::array tools{grammar::ToolSchema{"f", &schema}, grammar::ToolSchema{"a.b"},
                                  grammar::ToolSchema{"f (x"}};
    if ((flags & 8) == 0) options.tools = tools;
    const ChatFormat& format = detect_chat_format((flags & 64) != 0 ? "<function=" : "");

    const OutputDelta expected = parse_in_chunks(format, options, input.substr(1), input.size());
    expect(expected == parse_in_chunks(format, options, input.substr(1), 1), "streaming changes the parsed output");
    if (options.streams_calls) return;  // streamed arguments are valid JSON only under the grammar
    for (const ToolCallDelta& call : expected.calls) {
        // JSON allows integers of any length, but the library accepts only those within the range of a double.
        const bool may_overflow = call.arguments.size() > std::numeric_limits<double>::max_exponent10;
        expect(utf8::is_valid(call.name) && (Json::accept(call.arguments) || may_overflow), "invalid call: {}({})",
               call.name, call.arguments);
    }
}

const Target output_parser_target("output_parser", Target::InputFormat::Bytes, fuzz_output_parser);

}  // namespace
}  // namespace runnel::fuzz
