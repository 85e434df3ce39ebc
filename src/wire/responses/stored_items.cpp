#include "wire/responses/stored_items.h"

#include <format>

#include <nlohmann/json.hpp>

#include "base/format.h"
#include "base/request_memory.h"
#include "base/utf8.h"

namespace runnel::responses {

StoredItems::StoredItems(const Service& service, const JsonNode& request, const ResponseWriter& writer)
    : store_(service.get_store()), api_key_(writer.api_key), id_prefix_(to_hex(writer.cache_scope)) {
    const JsonNode previous = request["previous_response_id"];
    if (previous) {
        inherited_texts_ = load_items(previous, true);
        parent_id_ = id_prefix_ + previous.as<std::string>();
    }

    const JsonNode input = previous ? request["input"] : require_field(request["input"]);
    input.check_value(!input || input.is_string() || input.is_array(), "a string or an array of items");
    if (input.is_string()) {
        const Json& message = parsed_.parse(R"({"role":"user","content":)" + dump_json(*input.get_json()) + "}");
        items_.emplace_back(&message, "input");
        return;
    }
    for (JsonNode& item : read_object_array(input)) {
        if (item["type"] == "item_reference" || (item["id"] && !item["type"] && !item["role"])) {
            load_items(item["id"], false);
        } else {
            items_.push_back(std::move(item));
        }
    }
}

std::vector<TextStore::Text> StoredItems::load_items(const JsonNode& id, bool is_response) {
    const std::string key = require_nonempty_string(id);
    std::optional<std::vector<TextStore::Text>> texts = store_.find(api_key_, id_prefix_ + key);
    if (!texts) {
        throw_error(
            R"({} "{}" was not found: the server keeps only recent responses, and only while it runs; send the )"
            "full conversation instead",
            id.get_name(), utf8::truncate(key, 100));
    }
    id.check_value(key.starts_with("resp_") == is_response, is_response ? "the id of a response" : "the id of an item");
    for (const TextStore::Text& text : *texts) {
        loaded_bytes_ += text->size();
        if (loaded_bytes_ > text_store_bytes) throw_error("the referenced items exceed {} bytes", text_store_bytes);
        charge_memory(2 * sizeof(JsonNode));
        items_.emplace_back(&parsed_.parse(*text), id.get_name());
    }
    return *std::move(texts);
}

bool StoredItems::store_response(const std::string& id,
                                 std::span<const std::pair<std::string, std::string>> output) const {
    std::vector<TextStore::Text> texts = inherited_texts_;
    const auto append_text = [&texts](std::string text) {
        text.shrink_to_fit();
        charge_memory(text.size() + 4 * sizeof(TextStore::Text));
        texts.push_back(std::make_shared<const std::string>(std::move(text)));
    };
    for (const JsonNode& item : get_items().subspan(inherited_texts_.size())) append_text(dump_json(*item.get_json()));
    for (const auto& [item_id, item] : output) {
        append_text(item);
        store_.insert(api_key_, id_prefix_ + item_id, std::span(texts).last(1));
    }
    return store_.insert(api_key_, id_prefix_ + id, texts, parent_id_);
}

}  // namespace runnel::responses
