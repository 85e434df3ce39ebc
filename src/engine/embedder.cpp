#include "engine/embedder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/request_memory.h"

namespace runnel {

Embedder::Embedder(LoadedModel& model, const EngineOptions& options)
    : backend_(*model.backend),
      encoder_(model.encoder.value()),
      info_(model.info),
      max_batch_tokens_(options.get_max_batch_tokens(model.info.capabilities.default_batch_tokens)),
      max_queue_size_(options.max_queue_size),
      thread_([this] { run_loop(); }) {}

Embedder::~Embedder() {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    wakeup_.notify_one();
}

EngineStats Embedder::get_stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.tokens_per_page = tokens_per_page;
    stats.waiting_count = request_count_ - stats.running_count;
    return stats;
}

void Embedder::embed(std::span<const TokenizedText> texts, const std::stop_token& stop, const EmbeddingVisitor& visit) {
    {
        const std::lock_guard lock(mutex_);
        if (request_count_ - info_.max_sequences >= max_queue_size_) throw QueueFull(max_queue_size_);
        ++request_count_;
    }
    const auto decrement_requests = [](Embedder* self) {
        const std::lock_guard lock(self->mutex_);
        --self->request_count_;
    };
    const std::unique_ptr<Embedder, decltype(decrement_requests)> request_guard(this, decrement_requests);
    for (size_t first = 0; first < texts.size();) first = embed_chunk(texts, first, stop, visit);
}

bool Embedder::can_fit_batch(size_t text_count, size_t token_count) const {
    constexpr size_t max_batch_texts = 64;  // each text occupies at least one page
    return text_count == 1 || (text_count <= max_batch_texts && token_count <= max_batch_tokens_);
}

size_t Embedder::count_output_floats(const TokenizedText& text) const {
    return (info_.retrieval.pooling == Pooling::None ? text.tokens.size() : 1) * info_.retrieval.embedding_size;
}

/// Embeds the texts from index `first` that fit in one batch, and returns the index of the next text.
size_t Embedder::embed_chunk(std::span<const TokenizedText> texts, size_t first, const std::stop_token& stop,
                             const EmbeddingVisitor& visit) {
    size_t end = first;
    size_t token_count = 0;
    size_t float_count = 0;
    for (; end < texts.size() && can_fit_batch(end + 1 - first, token_count + texts[end].tokens.size()); ++end) {
        token_count += texts[end].tokens.size();
        float_count += count_output_floats(texts[end]);
    }
    // Scratch for up to max_batch_tokens_ is not charged, as in generation. A longer text is charged for the excess.
    const size_t scratch_bytes =
        (token_count - std::min(token_count, max_batch_tokens_)) * encoder_.estimate_bytes_per_row();
    charge_memory(float_count * sizeof(float) + scratch_bytes);
    std::vector<float> embeddings(float_count);

    std::future<void> done;
    {
        const std::lock_guard lock(mutex_);
        waiting_.push_back({texts.subspan(first, end - first), token_count, embeddings.data(), stop});
        done = waiting_.back().done.get_future();
    }
    wakeup_.notify_one();
    done.get();
    refund_memory(scratch_bytes);

    if (stop.stop_requested()) throw_error("the request was cancelled");
    if (!std::ranges::all_of(embeddings, [](float value) { return std::isfinite(value); }))
        throw std::runtime_error("the embedding is not finite; check the model file with `runnel inspect --verify`");
    std::span<float> remaining = embeddings;
    for (size_t i = first; i < end; remaining = remaining.subspan(count_output_floats(texts[i++])))
        visit(i, remaining.first(count_output_floats(texts[i])));
    refund_memory(float_count * sizeof(float));
    return end;
}

void Embedder::run_loop() {
    constexpr double time_slice_seconds = 0.1;
    std::unique_lock lock(mutex_);
    for (;;) {
        wakeup_.wait(lock, [this] { return is_stopping_ || !waiting_.empty() || !batches_.empty(); });
        if (is_stopping_) return;
        if (!waiting_.empty() && std::ssize(batches_) < info_.max_sequences) start_batch();
        finish_batches();  // a new batch may already be cancelled
        lock.unlock();
        std::unique_lock pool_lock(backend_.get_pool());
        const auto start = Clock::now();
        runner_.run_time_slice(time_slice_seconds);
        pool_lock.unlock();
        lock.lock();
        stats_.prompt_seconds += get_elapsed_seconds(start);
        finish_batches();
    }
}

/// Starts a task for the oldest waiting chunk and all others that fit in the same batch. Requires mutex_.
void Embedder::start_batch() {
    Batch& batch = batches_.emplace_back();
    std::vector<EncoderInput> inputs;
    for (auto next = waiting_.begin(); next != waiting_.end();) {
        const auto chunk = next++;
        if (!can_fit_batch(inputs.size() + chunk->texts.size(), batch.token_count + chunk->token_count)) continue;
        for (float* output = chunk->embeddings; const TokenizedText& text : chunk->texts) {
            inputs.push_back({text.tokens, text.padding_token_count, output});
            output += count_output_floats(text);
        }
        batch.token_count += chunk->token_count;
        batch.chunks.splice(batch.chunks.end(), waiting_, chunk);
        ++stats_.running_count;
    }
    batch.task = runner_.add_task(encoder_.encode_texts(std::move(inputs)));
}

/// Removes the finished and the cancelled batches. Frees the scratch that a request was charged for before waking the
/// request, which then releases its reservation. Requires mutex_.
void Embedder::finish_batches() {
    for (auto& [chunks, token_count, task] : batches_) {
        const auto is_cancelled = [](const EmbeddingChunk& chunk) { return chunk.stop.stop_requested(); };
        if (!task->is_finished() && !std::ranges::all_of(chunks, is_cancelled)) continue;
        const std::exception_ptr failure = task->get_failure();
        if (task->is_finished() && !failure) {
            ++stats_.step_count;
            stats_.prompt_tokens += static_cast<int64_t>(token_count);
            stats_.clamped_value_count = encoder_.get_clamped_value_count();
        }
        task.reset();
        if (failure || token_count > max_batch_tokens_) backend_.get_memory().release_scratch();
        stats_.running_count -= static_cast<int>(chunks.size());
        for (EmbeddingChunk& chunk : chunks) failure ? chunk.done.set_exception(failure) : chunk.done.set_value();
    }
    std::erase_if(batches_, [](const Batch& batch) { return !batch.task; });
}

}  // namespace runnel
