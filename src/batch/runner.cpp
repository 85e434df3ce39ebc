#include "batch/runner.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "base/os/thread.h"
#include "batch/request.h"

namespace runnel::batch {
namespace {

/// Runs one worker thread per in-flight line, because route handlers block. mutex_ guards all shared state.
class BatchRunner {
public:
    BatchRunner(const InputFile& requests, ResultFile& results, const Service& service)
        : service_(service), reader_(requests), results_(results) {}

    ~BatchRunner() { cancel(); }  // destroying workers_ then joins the threads
    BatchRunner(const BatchRunner&) = delete;
    BatchRunner& operator=(const BatchRunner&) = delete;

    void cancel() { cancel_source_.request_stop(); }

    void run(const std::function<void(const ResultCounts&)>& on_progress) {
        constexpr std::chrono::milliseconds progress_interval{100};
        std::unique_lock lock(mutex_);
        // Queue as many requests as the engine runs, so that a freed slot is refilled in the next step.
        const int64_t remaining_count = results_.get_counts().request_count - results_.get_counts().result_count;
        const int64_t worker_count = std::min(int64_t{2} * service_.get_info().max_sequences, remaining_count);
        for (; active_count_ < worker_count; ++active_count_) workers_.emplace_back([this] { run_worker(); });
        do {
            const ResultCounts counts = results_.get_counts();
            lock.unlock();
            on_progress(counts);
            lock.lock();
        } while (!worker_exited_.wait_for(lock, progress_interval, [this] { return active_count_ == 0; }));
        if (first_exception_) std::rethrow_exception(first_exception_);
    }

private:
    void run_worker() {
        std::unique_lock lock(mutex_);
        try {
            while (const std::optional<Line> line = acquire_line(lock)) {
                lock.unlock();
                std::optional<LineResponse> response = execute_line(*line, service_, cancel_source_.get_token());
                lock.lock();
                in_flight_bytes_ -= line->text.size();
                line_finished_.notify_all();
                if (response && !first_exception_) results_.append(*line, std::move(*response));
            }
        } catch (const std::exception&) {
            if (!lock) lock.lock();
            if (!first_exception_) first_exception_ = std::current_exception();
            cancel();
        }
        --active_count_;
        worker_exited_.notify_one();
    }

    std::optional<Line> acquire_line(std::unique_lock<std::mutex>& lock) {
        // Limit the in-flight bytes: lines with images are large, and the memory budget does not count them.
        line_finished_.wait(lock, cancel_source_.get_token(), [this] { return in_flight_bytes_ < 2 * max_line_bytes; });
        while (!cancel_source_.stop_requested()) {
            std::optional<Line> line = reader_.read_next();
            if (!line) break;
            if (results_.has_previous_result(line->index)) continue;
            in_flight_bytes_ += line->text.size();
            return line;
        }
        return std::nullopt;
    }

    const Service& service_;
    std::stop_source cancel_source_;
    std::mutex mutex_;
    std::condition_variable_any line_finished_;
    std::condition_variable worker_exited_;
    LineReader reader_;
    ResultFile& results_;
    size_t in_flight_bytes_ = 0;
    int64_t active_count_ = 0;
    std::exception_ptr first_exception_;
    std::vector<os::Thread> workers_;
};

}  // namespace

void run_requests(const InputFile& requests, ResultFile& results, const Service& service, const std::stop_token& stop,
                  const std::function<void(const ResultCounts&)>& on_progress) {
    BatchRunner runner(requests, results, service);
    const std::stop_callback on_stop(stop, [&runner] { runner.cancel(); });
    runner.run(on_progress);
}

}  // namespace runnel::batch
