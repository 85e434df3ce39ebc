#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <stop_token>

#include "base/os/thread.h"
#include "engine/encoder_runner.h"
#include "engine/engine_stats.h"
#include "engine/generation.h"
#include "engine/loaded_model.h"

namespace runnel {

/// Runs an embedding model on its own thread. A request queues one chunk of texts at a time, so its text count affects
/// neither memory use nor the latency of other requests. Small chunks share a forward pass, and concurrent passes are
/// time-sliced between layers.
class Embedder {
public:
    Embedder(LoadedModel& model, const EngineOptions& options);
    /// Requires that no call to embed is in progress.
    ~Embedder();

    /// Implements Engine::embed. `texts` must already be validated.
    void embed(std::span<const TokenizedText> texts, const std::stop_token& stop, const EmbeddingVisitor& visit);
    EngineStats get_stats() const;

private:
    /// Consecutive texts of one request. The request thread owns the referenced memory and waits for `done`.
    struct EmbeddingChunk {
        std::span<const TokenizedText> texts;
        size_t token_count = 0;
        float* embeddings = nullptr;
        std::stop_token stop;
        std::promise<void> done;
    };

    struct Batch {
        std::list<EmbeddingChunk> chunks;
        size_t token_count = 0;
        std::shared_ptr<const EncoderTask> task;
    };

    bool can_fit_batch(size_t text_count, size_t token_count) const;
    size_t count_output_floats(const TokenizedText& text) const;
    size_t embed_chunk(std::span<const TokenizedText> texts, size_t first, const std::stop_token& stop,
                       const EmbeddingVisitor& visit);

    void run_loop();
    void start_batch();
    void finish_batches();

    Backend& backend_;
    Encoder& encoder_;
    const ModelInfo& info_;
    size_t max_batch_tokens_;
    int max_queue_size_;
    EncoderRunner runner_;  ///< only thread_ uses runner_ and batches_
    std::list<Batch> batches_;

    mutable std::mutex mutex_;
    std::condition_variable wakeup_;
    std::list<EmbeddingChunk> waiting_;
    int request_count_ = 0;
    bool is_stopping_ = false;
    EngineStats stats_;
    os::Thread thread_;  ///< last, so that it is joined before the other members are destroyed
};

}  // namespace runnel
