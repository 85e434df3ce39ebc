#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/memory_budget.h"

namespace runnel {

constexpr size_t text_store_bytes = size_t{128} << 20;

/// Sequences of texts, such as the items of a conversation, that their owner can retrieve by id. A sequence links to
/// the parent that it extends, and an owner's equal texts are stored once. When the store is full or under memory
/// pressure, it evicts the least recently used sequence of the owner with the most bytes. Thread-safe.
class TextStore {
public:
    using Text = std::shared_ptr<const std::string>;

    explicit TextStore(size_t max_bytes, MemoryBudget& budget = MemoryBudget::get_global());

    std::optional<std::vector<Text>> find(std::string_view owner, std::string_view id);

    /// `id` must be new. `texts` is the complete sequence, starting with the texts of `parent_id` if that is set; the
    /// parent may have been evicted. Returns false, and stores nothing, if `texts` exceeds half of `max_bytes`.
    bool insert(std::string_view owner, std::string id, std::span<const Text> texts, std::string_view parent_id = {});

private:
    struct TextUsage {
        size_t ref_count = 0;
        MemoryReservation reservation;
    };
    struct TextOrder {
        bool operator()(const Text& left, const Text& right) const { return *left < *right; }
    };
    using TextPool = std::map<Text, TextUsage, TextOrder>;

    struct Sequence {
        std::string id;
        std::optional<std::list<Sequence>::iterator> parent;
        size_t text_count = 0;                  ///< including the ancestors' texts
        std::vector<TextPool::iterator> texts;  ///< excluding the ancestors' texts
        MemoryReservation reservation;
    };

    /// One owner's data.
    struct Partition {
        /// Least recently used first. A parent always follows its children, so the first sequence has no child.
        std::list<Sequence> sequences;
        std::map<std::string_view, std::list<Sequence>::iterator> by_id;
        TextPool texts;
        int64_t bytes = 0;

        void mark_used(std::list<Sequence>::iterator sequence);
        void evict_oldest();
    };

    void evict_bytes(int64_t bytes);  ///< requires mutex_
    int64_t count_bytes() const;

    MemoryBudget& budget_;
    int64_t max_bytes_;
    std::mutex mutex_;
    std::map<std::string, Partition, std::less<>> partitions_;
    Reclaimer reclaimer_;
};

}  // namespace runnel
