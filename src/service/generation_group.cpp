#include "service/generation_group.h"

#include <algorithm>
#include <format>
#include <utility>

#include "base/request_memory.h"
#include "grammar/step_budget.h"
#include "service/failure.h"
#include "service/group_scores.h"
#include "service/output_queue.h"
#include "service/stop_matcher.h"

namespace runnel {
namespace {

using SteadyClock = std::chrono::steady_clock;

constexpr std::chrono::seconds keep_alive_interval{5};

/// Runs on the engine thread and does only the work that decides whether a token is the last. A non-streaming request's
/// thread sleeps until a choice finishes, so it takes no CPU time from the engine.
class ChoiceListener : public GenerationListener {
public:
    ChoiceListener(size_t choice_index, const GenerationGroup& group, const Tokenizer& tokenizer,
                   StopMatcher stop_matcher, std::shared_ptr<OutputQueue> queue, int64_t request_bytes,
                   std::shared_ptr<PromptScores> scores)
        : choice_index_(choice_index),
          is_streaming_(group.settings.stream),
          includes_stop_string_(group.settings.include_stop_string),
          skips_special_tokens_(group.settings.skip_special_tokens),
          preserved_tokens_(group.preserved_tokens),
          reasoning_(group.reasoning),
          tokenizer_(tokenizer),
          stop_matcher_(std::move(stop_matcher)),
          queue_(std::move(queue)),
          request_bytes_(request_bytes),
          scores_(std::move(scores)) {}

    void on_scores(std::span<const ScoredToken> scores) override { scores_->tokens.assign_range(scores); }

    bool on_token(const GeneratedToken& token, const GenerationCounts& counts) override {
        constexpr size_t bytes_per_token = 128;  // includes the token's text and unused vector capacity
        const auto bytes = static_cast<int64_t>(bytes_per_token + (is_streaming_ ? sizeof(QueuedOutput) : 0) +
                                                token.alternatives.size() * sizeof(TokenLogprob));
        queue_->reserve(bytes);
        QueuedOutput& item = pending_.front();
        item.reserved_bytes += bytes;
        item.event.tokens.push_back(token);
        append_token_text(token.token, item);
        if (is_streaming_) push_output(std::exchange(pending_, std::list<QueuedOutput>(1)), counts);
        return stop_matcher_.get_match().empty();
    }

    void on_finish(const GenerationResult& result) noexcept override {
        pending_.front().event.finish_reason = result.reason;
        pending_.front().failure = result.failure;
        push_output(std::move(pending_), result.counts);
    }

    int64_t get_reserved_bytes() const override { return request_bytes_ + queue_->get_reserved_bytes(); }

    /// Completes a choice's last item. Runs on the request's thread, because it allocates.
    void finalize_output(QueuedOutput& item) {
        item.output += stop_matcher_.flush();
        item.event.stop_string = stop_matcher_.get_match();
        if (includes_stop_string_) item.output += stop_matcher_.get_match();
    }

private:
    void push_output(std::list<QueuedOutput> node, const GenerationCounts& counts) noexcept {
        node.front().event.choice_index = choice_index_;
        node.front().event.counts = counts;
        queue_->push(node);
    }

    void append_token_text(TokenId token, QueuedOutput& item) {
        if (tokenizer_.is_eog(token) && (skips_special_tokens_ || !includes_stop_string_)) return;
        std::string_view piece = tokenizer_.get_piece(token);
        const bool is_control = tokenizer_.is_control(token);
        if (is_control && skips_special_tokens_ && !std::ranges::contains(preserved_tokens_, piece) &&
            (reasoning_.is_in_reasoning() || !stop_matcher_.contains(piece)))
            piece = {};
        const size_t reasoning_bytes = reasoning_.push_token(piece);
        if (reasoning_bytes > 0) item.output.append(stop_matcher_.flush()).append(piece.substr(0, reasoning_bytes));
        if (reasoning_bytes == piece.size() && reasoning_.is_in_reasoning())
            item.event.reasoning_token_count = static_cast<int>(item.event.tokens.size());
        const std::string_view content = piece.substr(reasoning_bytes);
        if (content.empty()) return;
        item.output += is_control ? stop_matcher_.feed_control_token(piece) : stop_matcher_.feed(content);
    }

    size_t choice_index_;
    bool is_streaming_;
    bool includes_stop_string_;
    bool skips_special_tokens_;
    std::vector<std::string_view> preserved_tokens_;
    ReasoningTracker reasoning_;
    const Tokenizer& tokenizer_;
    StopMatcher stop_matcher_;
    std::shared_ptr<OutputQueue> queue_;
    int64_t request_bytes_;
    std::shared_ptr<PromptScores> scores_;  ///< null unless this choice scores its prompt
    std::list<QueuedOutput> pending_{1};    ///< always one node, so on_finish needs no allocation
};

GenerationRequest make_choice_request(GenerationGroup& group, size_t choice_index, bool scores_prompt,
                                      const Sha256& cache_scope) {
    const GenerationSettings& settings = group.settings;
    const TokenPrompt& prompt = group.prompts[choice_index / settings.choice_count];
    SamplingOptions sampling = settings.sampling;
    sampling.seed += choice_index % settings.choice_count;
    return {.prompt = prompt.tokens,
            .images = prompt.images,
            .sampling = std::move(sampling),
            .max_tokens = settings.max_tokens,
            .ignore_eos = settings.ignore_eos,
            .cache_prompt = settings.cache_prompt,
            .cache_scope = cache_scope,
            .top_logprobs = settings.top_logprobs,
            .constraint = std::move(group.constraints[choice_index]),
            .prompt_logprobs = scores_prompt ? settings.prompt_logprobs : std::nullopt,
            .adapter_scales = settings.adapter_scales};
}

/// Charges for each choice's copy of the request, and for the cache keys and n-gram index of the running choices.
void charge_for_choices(const GenerationGroup& group, int max_sequences) {
    constexpr size_t bytes_per_choice = 2048;
    constexpr size_t bytes_per_running_token = 96;
    const GenerationSettings& settings = group.settings;
    const size_t fixed_bytes = bytes_per_choice + settings.sampling.logit_bias.size() * 2 * sizeof(float) +
                               settings.sampling.dry.breakers.size() * 2 * sizeof(std::string);
    size_t max_length = 0;
    for (const TokenPrompt& prompt : group.prompts) {
        max_length = std::max(max_length, prompt.tokens.size());
        charge_memory(settings.choice_count * (fixed_bytes + prompt.tokens.size() * sizeof(TokenId)));
    }
    charge_memory(std::min<size_t>(group.size(), max_sequences) * max_length * bytes_per_running_token);
}

/// Counts each prompt once for all its choices. A token counts as cached only if no choice computed it.
GenerationCounts sum_usage(std::span<const GenerationCounts> choices, size_t choices_per_prompt) {
    GenerationCounts sum;
    for (; !choices.empty(); choices = choices.subspan(choices_per_prompt)) {
        int prompt_tokens = 0;
        int computed_tokens = 0;
        for (const GenerationCounts& counts : choices.first(choices_per_prompt)) {
            prompt_tokens = std::max(prompt_tokens, counts.prompt_tokens);
            computed_tokens = std::max(computed_tokens, counts.prompt_tokens - counts.cached_tokens);
            sum.generated_tokens += counts.generated_tokens;
            sum.decode_tokens += counts.decode_tokens;
            sum.drafted_tokens += counts.drafted_tokens;
            sum.accepted_tokens += counts.accepted_tokens;
            sum.prompt_ms = std::max(sum.prompt_ms, counts.prompt_ms);
            sum.generation_ms = std::max(sum.generation_ms, counts.generation_ms);
        }
        sum.prompt_tokens += prompt_tokens;
        sum.cached_tokens += prompt_tokens - computed_tokens;
    }
    return sum;
}

std::string_view format_finish_reason(FinishReason reason) {
    if (reason == FinishReason::EndOfTurn) return "end of turn";
    if (reason == FinishReason::Stopped) return "stop string";
    if (reason == FinishReason::Length) return "token limit";
    if (reason == FinishReason::ContextFull) return "context full";
    return reason == FinishReason::Cancelled ? "cancelled" : "failed: ";
}

std::string get_failure_message(const std::exception_ptr& failure) try {
    if (failure) std::rethrow_exception(failure);
    return "";
} catch (const std::exception& error) {
    return describe_failure(error).message;
}

/// Rethrows an Error other than ConstraintLimitError as a server error, since the engine has accepted the request.
void rethrow_from_engine(const std::exception_ptr& failure) try {
    if (failure) std::rethrow_exception(failure);
} catch (const grammar::ConstraintLimitError&) {
    throw;
} catch (const Error& error) {
    throw std::runtime_error(error.what());
}

std::string format_summary(std::string_view label, const OutputEvent& event, std::string_view error) {
    const GenerationCounts& counts = event.counts;
    std::string line = std::format(
        "{}: {} prompt tokens ({} cached) at {:.1f}/s, {} generated at {:.1f}/s", label, counts.prompt_tokens,
        counts.cached_tokens, compute_tokens_per_second(counts.prompt_tokens - counts.cached_tokens, counts.prompt_ms),
        counts.generated_tokens, compute_tokens_per_second(counts.decode_tokens, counts.generation_ms));
    if (counts.drafted_tokens > 0) {
        // Prefill yields the first token; each later step yields one sampled token plus the accepted draft tokens.
        const int step_count = std::max(counts.decode_tokens - counts.accepted_tokens, 1);
        line += std::format(", accept length {:.2f}", static_cast<double>(counts.decode_tokens) / step_count);
    }
    return std::format("{}, {}{}", line, format_finish_reason(*event.finish_reason), error);
}

}  // namespace

void run_generation_group(Engine& engine, GenerationGroup group, const StreamCallbacks& callbacks, const LogSink& log,
                          bool should_log_choices) {
    charge_for_choices(group, engine.get_info().max_sequences);
    group.preserved_tokens.append_range(group.settings.preserved_tokens);
    GroupScores scores(group);
    const int64_t request_bytes = RequestMemory::commit_charges();
    const auto queue = std::make_shared<OutputQueue>();
    const StopMatcher stop_matcher(group.settings.stop_strings);
    std::vector<GenerationCounts> counts(group.size());
    std::vector<std::shared_ptr<ChoiceListener>> listeners;
    std::vector<Generation> generations;
    for (size_t i = 0; i < group.size(); ++i) {
        const std::shared_ptr<PromptScores> to_fill = scores.get_scores_to_fill(i);
        listeners.push_back(std::make_shared<ChoiceListener>(i, group, engine.get_tokenizer(), stop_matcher, queue,
                                                             request_bytes, to_fill));
        generations.push_back({make_choice_request(group, i, to_fill != nullptr, callbacks.cache_scope), listeners[i]});
    }
    const auto cancel_all = [&listeners] {
        for (const auto& listener : listeners) listener->cancel();
    };
    const std::stop_callback on_stop(callbacks.stop, cancel_all);
    engine.submit(std::move(generations));

    // After the first exception, the loop dispatches no more events and only waits for the choices to finish.
    std::exception_ptr failure;
    const auto run_guarded = [&](const auto& action) {
        try {
            action();
        } catch (...) {
            if (!failure) failure = std::current_exception();
            cancel_all();
        }
    };
    auto keep_alive_deadline = SteadyClock::now() + keep_alive_interval;
    const auto dispatch_event = [&](QueuedOutput& item) {
        OutputEvent& event = item.event;
        for (const std::string& message : engine.drain_log_messages()) log(message);
        if (event.finish_reason && should_log_choices)
            log(format_summary(group.log_label, event, get_failure_message(item.failure)));
        if (failure) return;
        rethrow_from_engine(item.failure);
        if (event.finish_reason) listeners[event.choice_index]->finalize_output(item);
        counts[event.choice_index] = event.counts;
        event.usage = sum_usage(counts, group.settings.choice_count);
        event.delta = group.parse_output(event.choice_index, item.output, event.finish_reason);
        if (callbacks.on_event(std::move(event))) keep_alive_deadline = SteadyClock::now() + keep_alive_interval;
        if (group.settings.stream) queue->release(item.reserved_bytes);  // a non-streaming caller retains the events
    };
    const auto send_keep_alive = [&] {
        GenerationCounts usage = sum_usage(counts, group.settings.choice_count);
        usage.prompt_tokens = 0;
        for (const TokenPrompt& prompt : group.prompts) usage.prompt_tokens += static_cast<int>(prompt.tokens.size());
        callbacks.send_keep_alive(usage);
    };

    for (size_t running_count = group.size(); running_count > 0;) {
        for (QueuedOutput& item : scores.attach_scores(queue->pop_all(keep_alive_deadline))) {
            item.event.is_last = item.event.finish_reason && --running_count == 0;
            run_guarded([&] { dispatch_event(item); });
        }
        if (running_count > 0 && SteadyClock::now() >= keep_alive_deadline) {
            if (group.settings.stream && callbacks.send_keep_alive && !failure) run_guarded(send_keep_alive);
            keep_alive_deadline = SteadyClock::now() + keep_alive_interval;
        }
    }
    if (failure) std::rethrow_exception(failure);
}

}  // namespace runnel
