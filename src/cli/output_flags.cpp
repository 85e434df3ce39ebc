#include "cli/output_flags.h"

#include <atomic>
#include <csignal>
#include <format>

#include "base/os/os.h"
#include "cli/calibration_text.h"
#include "frontend/console.h"
#include "frontend/progress_bar.h"
#include "server/signal_watcher.h"

namespace runnel {

OutputFlags::OutputFlags(Flags& flags, OutputOptions& output) {
    flags.add_option("--calibration FILE", calibration_path_, "calibration data for GPTQ: text or JSONL chats");
    const std::string tokens_help = std::format("maximum calibration tokens (default: {})", max_calibration_tokens_);
    flags.add_option("--calibration-tokens N", max_calibration_tokens_, tokens_help)
        .set_range(min_calibration_tokens, 1 << 24);
    flags.add_option("--imatrix FILE", output.imatrix, "llama-imatrix importance matrix, instead of --calibration");
    flags.add_option("--force", output.overwrite, "overwrite the output file if it exists");
    flags.add_option("-t, --threads N", output.thread_count, "number of threads (default: all cores)")
        .set_range(1, 1024);
}

int OutputFlags::write_with_progress(const std::string& label, OutputOptions options,
                                     const std::function<Paths(const OutputOptions&)>& write) const {
    struct WriteInterrupted {};
    std::atomic<bool> interrupted = false;
    const SignalWatcher signals({SIGINT, os::get_termination_signal()}, [&] { interrupted = true; });
    const auto make_progress_callback = [&](ProgressBar& bar) {
        return [&](int64_t done, int64_t total) {
            if (interrupted) throw WriteInterrupted();
            bar.update(done, total);
        };
    };
    Paths output_paths;
    try {
        ProgressBar write_bar(label, ProgressBar::Unit::Bytes);
        ProgressBar calibration_bar("calibrating", ProgressBar::Unit::None, ProgressBar::NonTtyMode::Log);
        options.log = log_line;
        options.progress = make_progress_callback(write_bar);
        if (calibration_path_) {
            const auto read_sequences = [this, path = *calibration_path_](const Checkpoint& model) {
                return read_calibration_text(path, model, max_calibration_tokens_, log_line);
            };
            options.calibration = {*calibration_path_, read_sequences, make_progress_callback(calibration_bar)};
        }
        output_paths = write(options);
    } catch (const WriteInterrupted&) {
        log_line("runnel: interrupted; nothing was written");
        return 128 + SIGINT;
    }
    for (const auto& path : output_paths) write_output(path.string() + "\n");
    return 0;
}

}  // namespace runnel
