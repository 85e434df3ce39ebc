// Test driver for the output parser and the output constraint: reads one JSON request per line and writes one JSON
// response. See tests/support/output_parser.py. Text that may be invalid UTF-8 is encoded as an array of bytes.

#include <algorithm>
#include <cmath>
#include <format>
#include <iostream>
#include <numeric>
#include <random>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/chat_format.h"
#include "support/piece_tokenizer.h"
#include "wire/openai/requests.h"

namespace runnel {
namespace {

constexpr size_t padding_logit_count = 3;

std::string parse_byte_array(const Json& bytes) {
    std::string text;
    for (const Json& byte : bytes) text += static_cast<char>(byte.get<int>());
    return text;
}

std::vector<std::string> parse_byte_arrays(const Json& list) {
    std::vector<std::string> texts;
    for (const Json& bytes : list) texts.push_back(parse_byte_array(bytes));
    return texts;
}

const ChatFormat& read_chat_format(const Json& request) {
    return detect_chat_format(request.value("template", ""));
}

StructuredOutputOptions make_output_options(const Json& request) {
    StructuredOutputOptions output_options{.use_tool_grammar = request.value("tool_grammar", true),
                                           .in_reasoning = request.value("in_reasoning", false),
                                           .after_reasoning = request.value("after_reasoning", false),
                                           .continues_prefill = request.value("continues_prefill", false),
                                           .streams_calls = request.value("streams_calls", false)};
    if (const int budget = request.value("reasoning_budget", -1); budget >= 0) output_options.reasoning_budget = budget;
    if (request.contains("prefill")) output_options.prefill = request["prefill"].get_ref<const std::string&>();
    openai::read_output_options({&request, ""}, output_options);
    return output_options;
}

OutputDelta parse_pieces(const ChatFormat& chat_format, const OutputParserOptions& options,
                         const std::vector<std::string_view>& pieces, bool is_end_of_turn = true) {
    OutputParser parser(chat_format, options);
    OutputDelta output;
    for (size_t i = 0; i <= pieces.size(); ++i) {
        const OutputDelta delta = i < pieces.size() ? parser.feed(pieces[i]) : parser.finish(is_end_of_turn);
        if (!utf8::is_valid(delta.reasoning) || !utf8::is_valid(delta.content)) throw std::logic_error("invalid UTF-8");
        output += delta;
    }
    return output;
}

Json serialize_output(const OutputDelta& output) {
    Json calls = Json::array();
    for (const ToolCallDelta& call : output.calls) {
        calls.push_back({{"name", call.name}, {call.is_unfinished ? "unfinished" : "arguments", call.arguments}});
    }
    return {{"content", output.content}, {"reasoning", output.reasoning}, {"tool_calls", calls}};
}

/// Returns the parsed output and the part emitted before finish. Throws if splitting the text changes the result.
Json handle_parse(const Json& request) {
    const ChatFormat& chat_format = read_chat_format(request);
    const StructuredOutputOptions output_options = make_output_options(request);
    OutputParserOptions options = make_parser_options(output_options);
    options.reasoning_format = request.value("reasoning_format", ReasoningFormat::Deepseek);
    const std::string full_text = parse_byte_array(request.at("text"));
    const std::string_view text = full_text;
    const bool is_end_of_turn = request.value("turn_ends", true);
    const OutputDelta output = parse_pieces(chat_format, options, {text}, is_end_of_turn);
    std::vector<std::string_view> bytes;
    for (size_t i = 0; i < text.size(); ++i) {
        bytes.push_back(text.substr(i, 1));
        if (request.value("every_split", true) &&
            parse_pieces(chat_format, options, {text.substr(0, i), text.substr(i)}, is_end_of_turn) != output) {
            throw std::logic_error(std::format("splitting at offset {} changes the output", i));
        }
    }
    const OutputDelta bytewise = parse_pieces(chat_format, options, bytes, is_end_of_turn);
    if (bytewise != output && !request.value("has_stray_think_end", false))
        throw std::logic_error("feeding single bytes changes the output");
    return {{"reply", serialize_output(output)},
            {"bytewise", serialize_output(bytewise)},
            {"streamed", serialize_output(OutputParser(chat_format, options).feed(text))}};
}

void check_mask(TokenConstraint& constraint, const Tokenizer& tokenizer) {
    std::vector<float> logits(tokenizer.size() + padding_logit_count, 1);
    constraint.apply_mask(logits);
    for (TokenId token = 0; token < static_cast<TokenId>(logits.size()); ++token) {
        if (constraint.is_allowed(token) ? logits[token] != 1 : logits[token] != -INFINITY) {
            throw std::logic_error(
                std::format("apply_mask and is_allowed disagree on '{}'", tokenizer.get_piece(token)));
        }
    }
}

/// Feeds the pieces to the constraint in order, up to the first one that it rejects.
Json handle_follow(const Json& request) {
    const std::vector<std::string> pieces = parse_byte_arrays(request.at("pieces"));
    const Tokenizer tokenizer = make_piece_tokenizer(pieces);
    const CompiledConstraints compiled =
        ConstraintCompiler(tokenizer, read_chat_format(request)).compile(make_output_options(request));
    TokenConstraint* constraint = compiled.per_sequence[0].get();
    if (!constraint) return {{"constrained", false}};
    size_t accepted_count = 0;
    for (; accepted_count < pieces.size() && constraint->is_allowed(*tokenizer.find_token(pieces[accepted_count]));
         ++accepted_count) {
        constraint->accept_token(*tokenizer.find_token(pieces[accepted_count]));
        if (request.value("check_masks", false)) check_mask(*constraint, tokenizer);
    }
    return {{"constrained", true},
            {"ignored", compiled.ignored_keywords},
            {"taken", accepted_count},
            {"can_end", constraint->is_allowed(*tokenizer.get_eos())},
            {"forced", tokenizer.decode(constraint->get_forced_tokens())}};
}

/// Samples allowed tokens at random, with a growing bias toward closing_tokens_, until end of turn or max_tokens_.
class RandomModel {
public:
    explicit RandomModel(const Json& request)
        : tokenizer_(make_piece_tokenizer(parse_byte_arrays(request.at("pieces")))),
          random_(request.at("seed").get<unsigned>()),
          all_tokens_(tokenizer_.size() + padding_logit_count),
          max_tokens_(request.at("limit")) {
        std::iota(all_tokens_.begin(), all_tokens_.end(), 0);
        for (const std::string& piece : parse_byte_arrays(request.at("closers")))
            closing_tokens_.push_back(*tokenizer_.find_token(piece));
    }

    const Tokenizer& get_tokenizer() const { return tokenizer_; }

    std::optional<std::string> generate(TokenConstraint& constraint) {
        constexpr unsigned ramp_steps = 60;
        std::string text;
        for (unsigned step = 0; step < max_tokens_; ++step) {
            if (random_() % 24 == 0) check_mask(constraint, tokenizer_);
            std::optional<TokenId> token;
            if (random_() % ramp_steps < std::min(step + 10, ramp_steps - 5))
                token = sample_allowed_token(closing_tokens_, constraint);
            if (!token) token = sample_allowed_token(all_tokens_, constraint);
            if (!token) throw std::logic_error("no token is allowed after " + text);
            if (tokenizer_.is_eog(*token)) return text;
            constraint.accept_token(*token);
            text += tokenizer_.get_piece(*token);
        }
        return std::nullopt;
    }

private:
    std::optional<TokenId> sample_allowed_token(std::vector<TokenId>& tokens, TokenConstraint& constraint) {
        for (size_t i = 0; i < tokens.size(); ++i) {
            std::swap(tokens[i], tokens[i + random_() % (tokens.size() - i)]);
            if (constraint.is_allowed(tokens[i])) return tokens[i];
        }
        return std::nullopt;
    }

    Tokenizer tokenizer_;
    std::mt19937 random_;
    std::vector<TokenId> all_tokens_;
    std::vector<TokenId> closing_tokens_;
    unsigned max_tokens_;
};

Json handle_sample(const Json& request) {
    RandomModel model(request);
    const ConstraintCompiler compiler(model.get_tokenizer(), read_chat_format(request));
    const StructuredOutputOptions output_options = make_output_options(request);
    Json samples = Json::array();
    for (int i = 0; i < request.at("count"); ++i) {
        if (const std::optional<std::string> text = model.generate(*compiler.compile(output_options).per_sequence[0])) {
            OutputParserOptions options = make_parser_options(output_options);
            const OutputDelta output = parse_pieces(read_chat_format(request), options, {*text});
            options.streams_calls = output_options.should_constrain_calls();
            if (parse_pieces(read_chat_format(request), options, {*text}) != output) {
                throw std::logic_error("streaming the tool calls changes the parsed output of " + *text);
            }
            samples.push_back({{"text", *text}, {"reply", serialize_output(output)}});
        }
    }
    return {{"samples", samples}};
}

}  // namespace
}  // namespace runnel

int main() try {
    using namespace runnel;
    for (std::string line; std::getline(std::cin, line);) {
        const Json request = parse_json(line, "the request");
        const std::string action = request.at("action");
        Json response;
        try {
            response = action == "parse"    ? handle_parse(request)
                       : action == "follow" ? handle_follow(request)
                                            : handle_sample(request);
        } catch (const Error& error) {
            response = {{"error", error.what()}};
        } catch (const std::logic_error& error) {
            response = {{"fault", error.what()}};
        }
        std::cout << dump_json(response) << '\n' << std::flush;
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
