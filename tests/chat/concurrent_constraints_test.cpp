#include <atomic>
#include <chrono>
#include <set>
#include <thread>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "chat/chat_format.h"
#include "chat/constraint_compiler.h"
#include "ops/sampling/batch_sampler.h"
#include "support/piece_tokenizer.h"

namespace runnel {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::StartsWith;

struct Workload {
    const ChatFormat* format = &detect_chat_format();
    int max_tokens = 40;
    int choice_count = 4;
};

/// Samples from flat logits for two requests, of which the second finds the grammar in the cache. Returns each
/// sequence's text, followed by its error message if it failed.
std::vector<std::string> generate_texts(const StructuredOutputOptions& output, const Workload& workload,
                                        int thread_count) {
    const auto [format, max_tokens, choice_count] = workload;
    const int row_count = 2 * choice_count;
    static const Tokenizer tokenizer =
        make_piece_tokenizer({"ab", "aaaaaaaaaaaaaaaa", "\":", "\",", "12", "name", "tags", "[{", "}]", "</", "='"});
    const ConstraintCompiler compiler(tokenizer, *format);
    std::vector<std::unique_ptr<TokenConstraint>> constraints;
    while (std::ssize(constraints) < row_count) {
        for (auto& constraint : compiler.compile(output, choice_count).per_sequence)
            constraints.push_back(std::move(constraint));
    }
    ThreadPool pool(thread_count);
    BatchSampler sampler(pool, {.size = tokenizer.size(), .end_tokens = {0}});
    std::vector<SamplingOptions> options(row_count);
    std::vector<std::vector<TokenId>> contexts(row_count);
    std::vector<std::string> texts(row_count);
    std::vector<SamplingChain> chains;
    for (int row = 0; row < row_count; ++row) {
        options[row].seed = row;
        chains.push_back({{.options = &options[row], .ignore_eos = true, .constraint = constraints[row].get()}, row});
    }
    for (int step = 0; step < max_tokens; ++step) {
        std::vector<float> logits(static_cast<size_t>(row_count) * tokenizer.size());
        std::vector<SampledTokens> results(chains.size());
        sampler.submit({logits.data(), row_count, tokenizer.size()}, chains, results);
        sampler.collect();
        std::vector<SamplingChain> unfinished;
        for (size_t i = 0; i < chains.size(); ++i) {
            const int row = chains[i].first_row;
            try {
                if (results[i].failure) std::rethrow_exception(results[i].failure);
            } catch (const Error& error) {
                texts[row] += error.what();
                continue;
            }
            const TokenId token = results[i].tokens.front().token;
            if (tokenizer.is_eog(token)) continue;
            texts[row] += tokenizer.get_piece(token);
            contexts[row].push_back(token);
            chains[i].request.context = contexts[row];
            unfinished.push_back(chains[i]);
        }
        chains = std::move(unfinished);
    }
    return texts;
}

/// Returns the texts.
std::vector<std::string> expect_independent_of_thread_count(const StructuredOutputOptions& output,
                                                            const Workload& workload = {}) {
    std::vector<std::string> texts = generate_texts(output, workload, 1);
    EXPECT_EQ(generate_texts(output, workload, 4), texts);
    EXPECT_GT(std::set(std::from_range, texts).size(), texts.size() / 2);
    return texts;
}

const Json& get_schema() {
    static const Json schema = Json::parse(R"({"type": "object", "additionalProperties": false,
        "required": ["name", "tags"], "properties": {"name": {"type": "string", "pattern": "^[a-c]{1,4}$"},
        "tags": {"type": "array", "items": {"anyOf": [{"type": "integer", "maximum": 99}, {"$ref": "#"}]}}}})");
    return schema;
}

TEST(ConcurrentConstraints, JsonSchemaMatchesSerialResults) {
    EXPECT_THAT(expect_independent_of_thread_count(
                    {.response_format = ResponseFormat{&get_schema()}, .continues_prefill = true}),
                Each(HasSubstr("{")));
}

/// The choices share the parse stack of the prefill.
TEST(ConcurrentConstraints, PrefilledJsonMatchesSerialResults) {
    const StructuredOutputOptions output{.response_format = ResponseFormat{&get_schema()},
                                         .continues_prefill = true,
                                         .prefill = R"({"tags": [{"name": ")"};
    EXPECT_THAT(expect_independent_of_thread_count(output), Each(HasSubstr("\"")));
}

TEST(ConcurrentConstraints, ToolCallsMatchSerialResults) {
    const StructuredOutputOptions output{
        .tools = {{"label", &get_schema(), true}}, .call_required = true, .continues_prefill = true};
    EXPECT_THAT(expect_independent_of_thread_count(output), Each(HasSubstr("<|tool_call_start|>")));
    EXPECT_THAT(expect_independent_of_thread_count(output, {&detect_chat_format("<function="), 100}),
                Each(HasSubstr("<function=label>")));
}

TEST(ConcurrentConstraints, GbnfMatchesSerialResults) {
    const ResponseFormat format{.gbnf = R"gbnf(root ::= "(" ([a-c] | root){2,3} ")")gbnf"};
    EXPECT_THAT(expect_independent_of_thread_count({.response_format = format, .continues_prefill = true}),
                Each(StartsWith("(")));
}

TEST(ConcurrentConstraints, WorkLimitIsReachedAtSameToken) {
    const ResponseFormat format{.gbnf = "root ::= s\ns ::= [ab] s [ab]? | \"\""};
    const std::vector texts = expect_independent_of_thread_count({.response_format = format, .continues_prefill = true},
                                                                 {.max_tokens = 1000, .choice_count = 1});
    EXPECT_THAT(texts, testing::Contains(HasSubstr("too ambiguous")));
}

/// Allows only token 1. apply_mask returns when two masks are in progress, or after a timeout.
class RendezvousConstraint : public TokenConstraint {
public:
    explicit RendezvousConstraint(std::atomic<int>& started_count) : started_count_(started_count) {}

    bool is_allowed(TokenId token) override { return token == 1; }
    void apply_mask(std::span<float> logits) override {
        logits[0] = masked_logit;
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
        for (++started_count_; started_count_ < 2; std::this_thread::yield()) {
            if (std::chrono::steady_clock::now() > deadline) throw_error("the other mask did not start");
        }
    }
    void accept_token(TokenId /*token*/) override {}
    std::vector<TokenId> get_forced_tokens() override { return {}; }

private:
    std::atomic<int>& started_count_;
};

TEST(ConcurrentConstraints, MasksAreComputedInParallel) {
    std::atomic<int> started_count = 0;
    RendezvousConstraint first(started_count);
    RendezvousConstraint second(started_count);
    const SamplingOptions options{.temperature = 0};
    const std::array<SamplingChain, 2> chains{
        {{{.options = &options, .constraint = &first}, 0}, {{.options = &options, .constraint = &second}, 1}}};
    std::array<float, 4> logits{1, 0, 1, 0};
    std::array<SampledTokens, 2> results;
    ThreadPool pool(2);
    BatchSampler sampler(pool, {.size = 2});
    sampler.submit({logits.data(), 2, 2}, chains, results);
    sampler.collect();
    for (const SampledTokens& result : results) {
        ASSERT_FALSE(result.failure);
        EXPECT_EQ(result.tokens.at(0).token, 1);
    }
}

}  // namespace
}  // namespace runnel
