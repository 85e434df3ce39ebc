// Runs, cancels and closes two models from many threads concurrently, under the sanitizers. Takes the options of
// runnel_open as arguments, and prints the status and the last chunk or error of each request.
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "runnel/runnel.h"

namespace {

constexpr int iteration_count = 2;  // per model
constexpr int requests_per_iteration = 8;

struct StreamState {
    runnel_request* request = nullptr;
    bool should_throw = false;
    std::atomic<bool> has_chunk = false;
    std::string last_chunk;
    int status = 0;
};

void record_chunk(const char* text, void* user) {
    StreamState& stream = *static_cast<StreamState*>(user);
    stream.last_chunk = text;
    stream.has_chunk = true;
    stream.has_chunk.notify_one();
    if (stream.should_throw) throw std::runtime_error("thrown by the callback");
}

/// Request 0 violates the API by throwing from its callback. Request 1 receives a chunk before runnel_close, and the
/// remaining requests race with runnel_close.
std::string run_iteration(runnel_model* model) {
    const char* const unbounded_request = R"({"prompt": "a", "ignore_eos": true, "stream": true})";
    std::vector<StreamState> streams(requests_per_iteration);
    streams[0].should_throw = true;
    {
        std::vector<std::jthread> threads;
        for (StreamState& stream : streams) {
            stream.request = runnel_request_new(model, "/v1/completions", unbounded_request);
            threads.emplace_back(
                [&stream] { stream.status = runnel_request_run(stream.request, record_chunk, &stream); });
            if (threads.size() <= 2) stream.has_chunk.wait(false);
            if (threads.size() % 3 == 0) threads.emplace_back(runnel_request_cancel, stream.request);
        }
        runnel_close(model);
    }
    std::string report;
    for (const StreamState& stream : streams) {
        const char* response = stream.status == 200 ? stream.last_chunk.c_str() : runnel_request_reply(stream.request);
        report += std::to_string(stream.status) + " " + response + "\n";
        runnel_request_free(stream.request);
    }
    return report;
}

}  // namespace

int main(int /*argc*/, char** argv) {
    const auto run_iterations = [argv] {
        for (int iteration = 0; iteration < iteration_count; ++iteration) {
            runnel_model* model = runnel_open(argv + 1, nullptr, nullptr, nullptr, 0);
            std::fputs(model != nullptr ? run_iteration(model).c_str() : "the model did not open\n", stdout);
        }
    };
    const std::jthread second_thread(run_iterations);
    run_iterations();
}
