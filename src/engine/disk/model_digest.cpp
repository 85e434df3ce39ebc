#include "engine/disk/model_digest.h"

#include <algorithm>
#include <mutex>

#include "base/arithmetic.h"
#include "base/digest.h"
#include "base/os/os.h"
#include "formats/adapter_file.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

void hash_tensor(Hasher& hasher, const Tensor& tensor, ThreadPool& pool) {
    constexpr int64_t chunk_bytes = 256 << 10;  // small enough to be checksummed while in the CPU cache
    const auto row_bytes = static_cast<int64_t>(tensor.get_row_bytes());
    const int64_t rows_per_chunk = ceil_div(chunk_bytes, row_bytes);
    std::vector<Checksum> checksums(ceil_div(tensor.count_rows(), rows_per_chunk));
    std::vector<std::vector<std::byte>> buffers(pool.size());
    pool.parallel_for(static_cast<int>(checksums.size()), [&](int chunk, int thread) {
        const int64_t row_count = std::min(rows_per_chunk, tensor.count_rows() - chunk * rows_per_chunk);
        buffers[thread].resize(row_count * row_bytes);
        tensor.read_rows(chunk * rows_per_chunk, row_count, buffers[thread].data());
        checksums[chunk] = compute_checksum(buffers[thread]);
    });
    hasher.add(tensor.name, tensor.type, tensor.shape, checksums);
}

void hash_checkpoint(Hasher& hasher, const Checkpoint& checkpoint, ThreadPool& pool) {
    hasher.add(checkpoint.metadata.get_entries().size(), checkpoint.tensors.size());
    for (const MetadataEntry& entry : checkpoint.metadata.get_entries()) {
        if (entry.key == "general.name") continue;  // a Hugging Face model is named after its directory
        hasher.add(entry.key, entry.type, entry.is_array, entry.bytes);
    }
    for (const Tensor& tensor : checkpoint.tensors) hash_tensor(hasher, tensor, pool);
}

void hash_adapter(Hasher& hasher, const AdapterFile& adapter, ThreadPool& pool) {
    hasher.add(adapter.rope_layout, adapter.pairs.size());
    for (const auto& [name, pair] : adapter.pairs) {
        hasher.add(name, pair.scale);
        hash_tensor(hasher, pair.lora_a, pool);
        hash_tensor(hasher, pair.lora_b, pool);
    }
}

/// Returns the KV cache page of a fixed input. This detects differences that no ID shows, such as another math library.
std::vector<std::byte> compute_probe_page(Backend& backend, Decoder& decoder, const CacheLayout& layout) {
    constexpr int token_count = tokens_per_page / 2;
    std::array<TokenId, token_count> tokens{};
    for (int i = 0; i < token_count; ++i) tokens[i] = i * decoder.get_vocab_size() / token_count;
    Memory& memory = backend.get_memory();
    const KvPages pages(memory, layout.kv, tokens_per_page);
    const Buffer conv_state = layout.conv.allocate_state(memory);
    ForwardBatch batch;
    batch.add_slice(tokens, {.page_table = pages.data(), .conv_state = conv_state.data<float>(), .output_count = 1});
    std::vector<std::byte> page(layout.kv.get_page_bytes());
    const std::lock_guard pool_lock(backend.get_pool());
    decoder.forward(batch);
    memory.download(page.data(), *pages.data(), page.size());
    return page;
}

}  // namespace

Sha256 compute_files_digest(const Checkpoint& text, const std::optional<Checkpoint>& vision,
                            const std::optional<Checkpoint>& drafter, const ModelFiles& files, ThreadPool& pool) {
    Hasher hasher;
    hasher.add(files.quantize.has_value(), files.quantize.value_or(BlockType::F32), vision.has_value(),
               drafter.has_value());
    hash_checkpoint(hasher, text, pool);
    if (vision) hash_checkpoint(hasher, *vision, pool);
    if (drafter) hash_checkpoint(hasher, *drafter, pool);
    const auto arch = text.metadata.get<std::string>("general.architecture");
    for (const AdapterConfig& adapter : files.adapters) hash_adapter(hasher, open_adapter(adapter.path, arch), pool);
    return hasher.finish();
}

Sha256 compute_model_digest(const Sha256& files_digest, Backend& backend, Decoder& decoder, const CacheLayout& layout,
                            const EngineOptions& options) {
    return Hasher()
        .add(files_digest, is_quantized(options.key_type), is_quantized(options.value_type))
        .add(os::get_build_id(), backend.get_name(), backend.get_capabilities().max_invariant_rows,
             compute_probe_page(backend, decoder, layout))
        .finish();
}

}  // namespace runnel
