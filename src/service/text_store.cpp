#include "service/text_store.h"

#include <algorithm>
#include <ranges>

namespace runnel {
namespace {

constexpr size_t store_node_bytes = 256;  // the overhead of one text or sequence

int64_t count_text_bytes(const TextStore::Text& text) {
    return static_cast<int64_t>(store_node_bytes + text->capacity());
}

}  // namespace

TextStore::TextStore(size_t max_bytes, MemoryBudget& budget)
    : budget_(budget), max_bytes_(static_cast<int64_t>(max_bytes)), reclaimer_(budget, [this](int64_t bytes) {
          const std::lock_guard lock(mutex_);
          evict_bytes(bytes);
      }) {}

std::optional<std::vector<TextStore::Text>> TextStore::find(std::string_view owner, std::string_view id) {
    const std::lock_guard lock(mutex_);
    const auto partition = partitions_.find(owner);
    if (partition == partitions_.end()) return std::nullopt;
    const auto found = partition->second.by_id.find(id);
    if (found == partition->second.by_id.end()) return std::nullopt;
    partition->second.mark_used(found->second);

    std::vector<Text> texts(found->second->text_count);
    size_t index = texts.size();
    for (std::optional link = found->second; link; link = (*link)->parent) {
        for (const auto& text : (*link)->texts | std::views::reverse) texts[--index] = text->first;
    }
    return texts;
}

bool TextStore::insert(std::string_view owner, std::string id, std::span<const Text> texts,
                       std::string_view parent_id) {
    int64_t total_bytes = 0;
    for (const Text& text : texts) total_bytes += count_text_bytes(text);
    if (total_bytes > max_bytes_ / 2) return false;

    const std::lock_guard lock(mutex_);
    Partition& partition = partitions_[std::string(owner)];
    Sequence added{.id = std::move(id), .text_count = texts.size()};
    if (const auto parent = partition.by_id.find(parent_id); parent != partition.by_id.end()) {
        added.parent = parent->second;
        texts = texts.subspan(parent->second->text_count);
    }
    added.texts.reserve(texts.size());
    const size_t sequence_bytes = store_node_bytes + added.id.capacity() + texts.size_bytes();
    added.reservation = MemoryReservation(budget_, static_cast<int64_t>(sequence_bytes));

    // by_id is updated last, so after a failed allocation the sequence cannot be found and is evicted normally.
    const auto sequence = partition.sequences.insert(partition.sequences.end(), std::move(added));
    partition.bytes += sequence->reservation.size_bytes();
    partition.mark_used(sequence);
    for (const Text& text : texts) {
        const auto pooled = partition.texts.try_emplace(text).first;
        sequence->texts.push_back(pooled);
        if (pooled->second.ref_count++ > 0) continue;
        pooled->second.reservation = MemoryReservation(budget_, count_text_bytes(text));
        partition.bytes += pooled->second.reservation.size_bytes();
    }
    partition.by_id.emplace(sequence->id, sequence);
    evict_bytes(count_bytes() - max_bytes_);
    return true;
}

void TextStore::Partition::mark_used(std::list<Sequence>::iterator sequence) {
    for (std::optional it = sequence; it; it = (*it)->parent) sequences.splice(sequences.end(), sequences, *it);
}

void TextStore::Partition::evict_oldest() {
    const Sequence& oldest = sequences.front();
    for (const auto& text : oldest.texts) {
        if (--text->second.ref_count == 0) bytes -= texts.extract(text).mapped().reservation.size_bytes();
    }
    bytes -= oldest.reservation.size_bytes();
    by_id.erase(oldest.id);
    sequences.pop_front();
}

void TextStore::evict_bytes(int64_t bytes) {
    const int64_t target_bytes = std::max<int64_t>(count_bytes() - bytes, 0);
    while (count_bytes() > target_bytes) {
        const auto get_bytes = [](const auto& entry) { return entry.second.bytes; };
        std::ranges::max_element(partitions_, {}, get_bytes)->second.evict_oldest();
    }
}

int64_t TextStore::count_bytes() const {
    int64_t bytes = 0;
    for (const Partition& partition : partitions_ | std::views::values) bytes += partition.bytes;
    return bytes;
}

}  // namespace runnel
