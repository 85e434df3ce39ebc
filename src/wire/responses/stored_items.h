#pragma once

#include "wire/conversation_builder.h"
#include "wire/routes.h"

namespace runnel::responses {

/// A request's conversation as items, with references to stored responses and items resolved. A request can refer only
/// to data stored under the same API key and `cache_salt`.
class StoredItems {
public:
    StoredItems(const Service& service, const JsonNode& request, const ResponseWriter& writer);

    /// Returns the items of `previous_response_id`, followed by the items of `input`.
    std::span<const JsonNode> get_items() const { return items_; }
    bool has_new_items() const { return items_.size() > inherited_texts_.size(); }

    /// Stores the conversation under `id`, and each (ID, JSON) item of `output` under its own ID. Returns false if the
    /// conversation is too large for the store.
    bool store_response(const std::string& id, std::span<const std::pair<std::string, std::string>> output) const;

private:
    /// `id` must start with "resp_" if and only if `is_response`.
    std::vector<TextStore::Text> load_items(const JsonNode& id, bool is_response);

    TextStore& store_;
    std::string api_key_;
    std::string id_prefix_;  ///< the cache scope
    std::string parent_id_;
    JsonStorage parsed_;
    size_t loaded_bytes_ = 0;
    std::vector<TextStore::Text> inherited_texts_;
    std::vector<JsonNode> items_;
};

}  // namespace runnel::responses
