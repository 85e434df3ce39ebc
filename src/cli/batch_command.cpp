#include <chrono>
#include <csignal>
#include <format>

#include "base/error.h"
#include "base/os/os.h"
#include "batch/fingerprint.h"
#include "batch/request.h"
#include "batch/runner.h"
#include "cli/commands.h"
#include "cli/compat_flags.h"
#include "frontend/console.h"
#include "frontend/progress_bar.h"
#include "frontend/service_flags.h"
#include "server/server.h"
#include "server/signal_watcher.h"

namespace runnel {
namespace {

/// Loads the model and runs the requests that have no result. Returns false if a signal interrupted the run.
bool run_remaining_requests(const InputFile& requests, batch::ResultFile& results, const ServiceOptions& options) {
    os::use_single_heap();
    const Service service(options);

    // Signals are handled only from here on: during loading there is no state to save.
    std::stop_source interrupted;
    const SignalWatcher signals({SIGINT, os::get_termination_signal()}, [&interrupted] { interrupted.request_stop(); });
    const int64_t initial_count = results.get_counts().result_count;
    const auto start_time = std::chrono::steady_clock::now();
    try {
        ProgressBar bar(requests.get_path().filename().string(), ProgressBar::Unit::Items,
                        ProgressBar::NonTtyMode::Log);
        const auto on_progress = [&](const auto& counts) { bar.update(counts.result_count, counts.request_count); };
        batch::run_requests(requests, results, service, interrupted.get_token(), on_progress);
    } catch (const Error& error) {
        throw_error("{}; fix the error and rerun the same command to resume", error.what());
    }

    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count();
    const int64_t completed_count = results.get_counts().result_count - initial_count;
    const EngineStats stats = service.get_stats();
    log_line(std::format("{} lines in {:.1f} s, {:.1f}/s | prompts: {} tokens, {} more cached | output: {} tokens",
                         completed_count, seconds, static_cast<double>(completed_count) / seconds, stats.prompt_tokens,
                         stats.cached_tokens, stats.generated_tokens));
    if (!results.get_first_error().empty()) log_line("first error: " + results.get_first_error());
    if (results.get_counts().is_complete()) return true;
    if (!interrupted.stop_requested()) throw_error("{} changed during the run", requests.get_path().string());
    return false;
}

}  // namespace

int execute_batch_command(const Arguments& arguments) {
    Flags flags("batch",
                "Run offline batch inference on a JSONL file in OpenAI's Batch API format.\n"
                "Rerun the same command to resume after an interruption.\n"
                "Without --cache-ram the prefix cache keeps only recent prompts.");
    std::filesystem::path input;
    std::filesystem::path output;
    flags.add_option("FILE", input, R"(JSONL requests: {"custom_id", "method", "url", "body"})").set_required();
    flags.add_option("-o, --output FILE", output, "JSONL file for the results, in input order").set_required();
    ServiceFlags service_flags(flags);
    service_flags.declare_request_flags(flags);
    service_flags.get_model_flags().set_throughput_defaults();
    const CompatFlags compat_flags(flags);
    flags.parse(arguments);
    compat_flags.log_notice();

    const InputFile requests(input);
    batch::validate_requests(requests, log_line);
    ServiceOptions options = service_flags.resolve_options();
    options.log_activity = false;
    options.store = std::make_shared<TextStore>(0);  // no line can reference another's response id
    batch::ResultFile results(output, requests, batch::compute_fingerprint(options));
    const batch::ResultCounts& counts = results.get_counts();
    if (counts.is_complete()) {
        log_line("all requests already have results");
    } else {
        if (counts.result_count > 0)
            log_line(std::format("resuming after {} of {} lines", counts.result_count, counts.request_count));
        if (!run_remaining_requests(requests, results, options)) {
            log_line(std::format("runnel: interrupted after {} of {} lines; rerun the same command to resume",
                                 counts.result_count, counts.request_count));
            return 128 + SIGINT;
        }
    }
    results.finalize(input);
    log_line(std::format("{}: {} succeeded, {} failed", output.string(), counts.result_count - counts.error_count,
                         counts.error_count));
    if (counts.error_count > 0 && counts.error_count == counts.result_count) {
        throw_error("every request failed; {} has the errors, and must be removed before a retry", output.string());
    }
    return 0;
}

}  // namespace runnel
