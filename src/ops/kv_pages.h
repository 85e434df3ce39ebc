#pragma once

#include <vector>

#include "base/arithmetic.h"
#include "ops/kv_layout.h"
#include "ops/memory.h"

namespace runnel {

/// Owns the KV cache pages of one sequence that does not use the prefix cache.
class KvPages {
public:
    KvPages(Memory& memory, const KvLayout& layout, int token_count)
        : pages_(ceil_div(token_count, tokens_per_page)),
          storage_(Buffer::make_zeroed(memory, pages_.size() * layout.get_page_bytes())) {
        for (size_t i = 0; i < pages_.size(); ++i) pages_[i] = storage_.data() + i * layout.get_page_bytes();
    }

    std::byte* const* data() const { return pages_.data(); }

private:
    std::vector<std::byte*> pages_;
    Buffer storage_;
};

}  // namespace runnel
