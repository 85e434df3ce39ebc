// Handlers for /metrics. The llamacpp: metrics serve llama-server dashboards; request routers read the vllm: metrics.
#include <algorithm>
#include <format>

#include "base/format.h"
#include "wire/llama/handlers.h"

namespace runnel::llama {
namespace {

double divide_or_zero(double numerator, double denominator) {
    return denominator > 0 ? numerator / denominator : 0;
}

}  // namespace

std::string format_metrics(const EngineStats& stats) {
    MemoryBudget& budget = MemoryBudget::get_global();
    std::string text;
    const auto append = [&text](std::string_view name, double value, std::string_view help,
                                std::string_view labels = "") {
        const std::string_view type = name.ends_with("_total") ? "counter" : "gauge";
        text +=
            std::format("# HELP {0} {1}\n# TYPE {0} {2}\n{0}{3} {4}\n", name, help, type, labels, format_float(value));
    };

    append("llamacpp:prompt_tokens_total", stats.prompt_tokens, "Prompt tokens computed.");
    append("llamacpp:prompt_seconds_total", stats.prompt_seconds, "Time spent in prefill.");
    append("llamacpp:prompt_tokens_seconds", divide_or_zero(stats.prompt_tokens, stats.prompt_seconds),
           "Prompt tokens per second since startup.");
    append("llamacpp:tokens_predicted_total", stats.generated_tokens, "Tokens generated.");
    append("llamacpp:tokens_predicted_seconds_total", stats.generation_seconds, "Time spent generating.");
    append("llamacpp:predicted_tokens_seconds", divide_or_zero(stats.decode_tokens, stats.generation_seconds),
           "Generated tokens per second since startup.");
    append("llamacpp:n_decode_total", stats.step_count, "Engine steps.");
    append("llamacpp:requests_processing", stats.running_count, "Generations running.");
    append("llamacpp:requests_deferred", stats.waiting_count, "Generations waiting.");
    append("llamacpp:spec_decode_num_draft_tokens_total", stats.drafted_tokens, "Tokens drafted.");
    append("llamacpp:spec_decode_num_accepted_tokens_total", stats.accepted_tokens, "Drafted tokens accepted.");
    append("llamacpp:spec_decode_num_drafts_total", stats.draft_count, "Steps that verified a draft.");

    append("vllm:num_requests_running", stats.running_count, "Generations running.");
    append("vllm:num_requests_waiting", stats.waiting_count, "Generations waiting.");
    append("vllm:kv_cache_usage_perc", divide_or_zero(stats.used_pages, stats.pool_pages),
           "Fraction of the KV cache used by running sequences, from 0 to 1.");
    append("vllm:cache_config_info", 1, "Tokens per KV cache page, and total pages.",
           std::format(R"({{block_size="{}",num_gpu_blocks="{}"}})", stats.tokens_per_page, stats.pool_pages));

    append("runnel_accept_length", 1 + divide_or_zero(stats.accepted_tokens, stats.draft_count),
           "Mean tokens per step that verified a draft, including the bonus token.");
    append("runnel_cached_prompt_tokens_total", stats.cached_tokens, "Prompt tokens read from the prefix cache.");
    append("runnel_preemptions_total", stats.preemption_count, "Sequences preempted to free KV cache pages.");
    append("runnel_encoded_views_total", stats.encoded_tile_count, "Image tiles encoded by the vision tower.");
    append("runnel_kv_pages_used", stats.used_pages, "KV cache pages used by running sequences.");
    append("runnel_kv_pages_cached", stats.cached_pages, "Evictable pages in the prefix cache.");
    append("runnel_kv_pages_allocated", stats.allocated_pages,
           "Pages in memory; more than used plus cached is a leak.");
    append("runnel_memory_granted_bytes", budget.get_reserved_bytes(), "Bytes reserved by requests and caches.");
    append("runnel_memory_budget_bytes", budget.get_capacity(), "Current capacity of the memory budget.");
    append("runnel_kv_clamped_values_total", stats.clamped_value_count, "KV cache values clamped to the F16 range.");
    append("runnel_log_lines_dropped_total", dropped_log_line_count, "Log lines dropped because nothing read them.");
    return text;
}

std::string format_plain_metrics(const EngineStats& stats) {
    std::string text = format_metrics(stats);
    std::ranges::replace(text, ':', '_');
    return text;
}

std::string handle_metrics(const Service& service, const JsonNode& /*request*/, const ResponseWriter& /*writer*/) {
    return format_metrics(service.get_stats());
}

std::string handle_plain_metrics(const Service& service, const JsonNode& /*request*/,
                                 const ResponseWriter& /*writer*/) {
    return format_plain_metrics(service.get_stats());
}

}  // namespace runnel::llama
