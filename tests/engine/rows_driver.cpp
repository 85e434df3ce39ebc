// Usage: rows_driver MODEL FIRST END alone|cached|crowded|preempted [ADAPTER SCALE]... < TOKENS
// Requests the logits at prompt positions [FIRST, END) and three tokens. Writes float32 values: the cached token
// count, the preemption count, each position followed by its row, and then the tokens' log-probabilities.

#include <future>

#include "engine/engine.h"
#include "models/driver.h"

namespace runnel {
namespace {

struct RecordingListener : GenerationListener {
    void on_logits(int position, std::span<const float> values) override {
        if (throws_on_logits) throw_error("injected on_logits failure");
        recorded_values.push_back(static_cast<float>(position));
        recorded_values.append_range(values);
    }
    bool on_token(const GeneratedToken& token, const GenerationCounts& counts) override {
        if (counts.generated_tokens == 1) after_first_token();
        recorded_values.push_back(token.logprob);
        return true;
    }
    void on_finish(const GenerationResult& final_result) noexcept override { result.set_value(final_result); }

    bool throws_on_logits = false;
    std::function<void()> after_first_token = [] {};
    std::vector<float> recorded_values;
    std::promise<GenerationResult> result;
};

GenerationRequest make_request(std::vector<TokenId> prompt, PositionRange outputs, int max_tokens) {
    return {.prompt = std::move(prompt),
            .sampling = {.temperature = 0},
            .max_tokens = max_tokens,
            .ignore_eos = true,
            .top_logprobs = 0,
            .logits_range = outputs};
}

void submit_request(Engine& engine, GenerationRequest request, std::shared_ptr<RecordingListener> recorder) {
    std::vector<Generation> generations;
    generations.push_back({std::move(request), std::move(recorder)});
    engine.submit(std::move(generations));
}

void run_scenario(const ModelFiles& files, PositionRange outputs, const std::string& scenario) {
    const std::vector<TokenId> tokens = read_tokens();
    EngineOptions options{.thread_count = 2,
                          .gpu = should_test_gpu() ? GpuPolicy::Always : GpuPolicy::Never,
                          .gpu_batch_invariant = true,
                          .speculation = {.is_enabled = false}};
    if (scenario == "preempted") {
        // One token per step, in a page pool that the background request exhausts after about 30 steps.
        options.ubatch_size = 1;
        options.context_length = round_up(static_cast<int>(tokens.size()), tokens_per_page) + 2 * tokens_per_page;
    }
    Engine engine(files, options);
    if (engine.get_info().capabilities.uses_host_memory == should_test_gpu()) throw_error("the GPU was not used");
    const auto recorder = std::make_shared<RecordingListener>();
    const auto failing_listener = std::make_shared<RecordingListener>();
    failing_listener->throws_on_logits = true;
    const auto submit_requests = [&] {
        if (scenario == "crowded") {
            submit_request(engine, make_request(std::vector(9, 5), {2, 9}, 9), std::make_shared<RecordingListener>());
            submit_request(engine, make_request(std::vector(11, 6), {0, 4}, 9), failing_listener);
        }
        submit_request(engine, make_request(tokens, outputs, 3), recorder);
    };

    if (scenario == "cached") engine.generate(make_request(tokens, {}, 1));
    if (scenario == "alone" || scenario == "cached") {
        submit_requests();
    } else {
        // Submit from the engine thread, so that the requests are batched in the same steps on every run.
        const auto background_listener = std::make_shared<RecordingListener>();
        background_listener->after_first_token = submit_requests;
        submit_request(engine, make_request(std::vector(tokens_per_page - 1, 7), {}, scenario == "crowded" ? 9 : 50),
                       background_listener);
    }
    const GenerationResult result = recorder->result.get_future().get();
    if (result.failure) std::rethrow_exception(result.failure);
    if (result.reason != FinishReason::Length) throw_error("the request ended early");
    if (scenario == "crowded" && !failing_listener->result.get_future().get().failure)
        throw_error("the on_logits exception did not fail its request");
    write_floats(std::array{static_cast<float>(result.counts.cached_tokens),
                            static_cast<float>(engine.get_stats().preemption_count)});
    write_floats(recorder->recorded_values);
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) try {
    using namespace runnel;
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    ModelFiles files{arguments.at(0)};
    for (size_t i = 4; i < arguments.size(); i += 2)
        files.adapters.push_back({arguments[i], std::stof(arguments.at(i + 1))});
    run_scenario(files, {std::stoi(arguments.at(1)), std::stoi(arguments.at(2))}, arguments.at(3));
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
