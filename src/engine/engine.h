#pragma once

#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/adapter_scales.h"
#include "engine/engine_options.h"
#include "engine/engine_stats.h"
#include "engine/generation.h"
#include "engine/model_info.h"
#include "formats/metadata.h"
#include "tokenizer/tokenizer.h"

namespace runnel {

class Embedder;
struct LoadedModel;

/// A loaded model and the thread that runs it. Thread-safe.
class Engine {
public:
    Engine(const ModelFiles& files, const EngineOptions& options);
    /// Finishes every unfinished generation as Cancelled.
    ~Engine();

    const ModelInfo& get_info() const;
    const Metadata& get_metadata() const;
    const Tokenizer& get_tokenizer() const;
    EngineStats get_stats() const;
    AdapterScales& get_adapter_scales() { return adapter_scales_; }

    /// Queues all generations of one request, or none, without blocking. A shared prefix is computed once, even across
    /// requests that arrive together. Throws ContextExceeded, QueueFull, or Error for an invalid request.
    void submit(std::vector<Generation> generations);

    /// Returns and clears the queued log lines. The engine thread never logs: a sink may block or call the engine.
    std::vector<std::string> drain_log_messages();

    using RowVisitor = std::function<void(int position, std::span<const float> logits)>;
    /// Submits `request` and waits, calling `visit` as the listener's on_logits. Rethrows the generation's failure.
    GenerationResult generate(GenerationRequest request, RowVisitor visit = {});

    /// Blocks, and calls `visit` for each text in order on the calling thread, whose request is charged for the memory.
    /// Throws QueueFull, MemoryBudgetExceeded, or Error for a generator model, an invalid text or a `stop` request.
    void embed(std::span<const TokenizedText> texts, const std::stop_token& stop, const EmbeddingVisitor& visit);

private:
    class Worker;
    AdapterScales adapter_scales_;
    std::unique_ptr<LoadedModel> model_;
    // Exactly one is set: worker_ for a generator, embedder_ otherwise.
    std::unique_ptr<Worker> worker_;
    std::unique_ptr<Embedder> embedder_;
};

}  // namespace runnel
