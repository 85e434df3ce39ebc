#include "base/json.h"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <tuple>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/request_memory.h"

namespace runnel {
namespace {

// Bytes charged to a request in addition to string contents, including allocator overhead and vector growth.
constexpr size_t bytes_per_value = 64;
constexpr size_t bytes_per_string = 48;
constexpr size_t bytes_per_key = 64;

/// Returns the longest distance between quotation marks. The nlohmann lexer buffers up to two copies of such a span.
size_t find_max_quote_distance(std::string_view text) {
    size_t max_length = 0;
    for (size_t i = 0, start = 0; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
        if (text[i] == '"') start = i;
        max_length = std::max(max_length, i - start);
    }
    return max_length;
}

/// Returns the UTF-16 code unit of the escape sequence at `offset`, or 0 if there is none.
unsigned parse_unicode_escape(std::string_view text, size_t offset) {
    unsigned unit = 0;
    if (text.size() < offset + 6 || text.substr(offset, 2) != "\\u") return 0;
    std::from_chars(text.data() + offset + 2, text.data() + offset + 6, unit, 16);
    return unit;
}

/// Returns `text` with U+FFFD for each lone surrogate escape, which nlohmann rejects, or "" if `text` has none.
std::string replace_lone_surrogates(std::string_view text) {
    constexpr unsigned high_surrogate = 0xD800 >> 10;
    constexpr unsigned low_surrogate = 0xDC00 >> 10;
    std::string copy;
    for (size_t offset = 0; (offset = text.find('\\', offset)) != std::string_view::npos; offset += 2) {
        const unsigned prefix = parse_unicode_escape(text, offset) >> 10;
        if (prefix == high_surrogate && parse_unicode_escape(text, offset + 6) >> 10 == low_surrogate) {
            offset += 6;
        } else if (prefix == high_surrogate || prefix == low_surrogate) {
            if (copy.empty()) append_charged(copy, text);
            copy.replace(offset + 2, 4, "fffd");
        }
    }
    return copy;
}

/// SAX handler that builds a Json value. The nlohmann DOM builder does a linear search for every inserted key and
/// copies the members whenever an object grows, which takes minutes on a few megabytes.
class JsonBuilder {
public:
    JsonBuilder(std::string_view source, const JsonOptions& options) : source_(source), options_(options) {}

    ~JsonBuilder() {
        for (Json& value : values_) clear_recursively(value);
    }
    JsonBuilder(const JsonBuilder&) = delete;
    JsonBuilder& operator=(const JsonBuilder&) = delete;

    Json take_result() { return std::move(values_.back()); }

    bool null() { return add_value(nullptr); }
    bool boolean(bool value) { return add_value(value); }
    bool number_integer(int64_t value) { return add_value(value); }
    bool number_unsigned(uint64_t value) { return add_value(value); }
    bool binary(Json::binary_t& /*value*/) { return false; }
    bool start_array(size_t /*size*/) { return open_container(false); }
    bool start_object(size_t /*size*/) { return open_container(true); }

    bool number_float(double value, const std::string& text) {
        const bool preserves_digits = options_.preserves_big_integers && text.find_first_of(".eE") == std::string::npos;
        return add_value(preserves_digits ? Json::binary({text.begin(), text.end()}) : Json(value));
    }

    bool string(std::string& value) {
        charge_memory(bytes_per_string + value.size());
        return add_value(value);
    }

    bool key(std::string& name) {
        charge_memory(bytes_per_key + name.size());
        keys_.push_back(name);
        return true;
    }

    bool end_array() {
        const auto first = values_.begin() + stack_.back().first_index;
        return close_container(Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end())));
    }

    bool end_object() {
        const size_t size = values_.size() - stack_.back().first_index;
        std::string* keys = keys_.data() + (keys_.size() - size);
        Json* values = values_.data() + stack_.back().first_index;

        // Sorting finds duplicate keys in O(n log n) for any input, which hashing does not guarantee.
        std::vector<size_t> order(size);
        std::iota(order.begin(), order.end(), size_t{0});
        std::ranges::sort(order, [keys](size_t a, size_t b) { return std::tie(keys[a], a) < std::tie(keys[b], b); });
        std::vector<bool> is_duplicate(size);
        for (size_t i = size; i-- > 1;) {
            if (keys[order[i]] != keys[order[i - 1]]) continue;
            values[order[i - 1]] = std::move(values[order[i]]);
            is_duplicate[order[i]] = true;
        }

        Json::object_t object;
        object.reserve(size);
        for (size_t i = 0; i < size; ++i) {
            if (!is_duplicate[i]) object.emplace_back(std::move(keys[i]), std::move(values[i]));
        }
        keys_.resize(keys_.size() - size);
        return close_container(std::move(object));
    }

    /// Throws Error with the middle part of nlohmann's "[id] position: reason; last read: 'input'".
    bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
        std::string_view reason = error.what();
        reason.remove_prefix(reason.find("] ") + 2);
        reason = reason.substr(0, std::min(reason.find("; last read: "), reason.find(" parsing '")));
        throw_error("{} is not valid JSON: {}", source_, reason);
    }

private:
    struct Container {
        size_t first_index;  ///< index of the container's first element in values_
        bool is_object;
        std::string path;  ///< set only if options_ has stream handlers
    };

    std::string_view get_current_key() const { return stack_.back().is_object ? keys_.back() : std::string_view(); }

    bool add_value(Json value) {
        if (++value_count_ > options_.max_values)
            throw_error("{} has more than {} JSON values", source_, options_.max_values);
        charge_memory(bytes_per_value);
        const auto& handlers = options_.stream_handlers;
        const auto handler = stack_.empty() ? handlers.end() : handlers.find(stack_.back().path);
        if (handler == handlers.end()) {
            values_.push_back(std::move(value));
        } else {
            handler->second(get_current_key(), value);
            if (stack_.back().is_object) keys_.pop_back();
        }
        return true;
    }

    bool open_container(bool is_object) {
        if (stack_.size() == max_json_depth) throw_error("{} is nested deeper than {} levels", source_, max_json_depth);
        std::string path;
        if (!options_.stream_handlers.empty() && !stack_.empty())
            path = (stack_.size() > 1 ? stack_.back().path + '.' : "").append(get_current_key().substr(0, 64));
        stack_.push_back({values_.size(), is_object, std::move(path)});
        return true;
    }

    bool close_container(Json container) {
        values_.resize(stack_.back().first_index);
        stack_.pop_back();
        return add_value(std::move(container));
    }

    std::string_view source_;
    const JsonOptions& options_;
    size_t value_count_ = 0;
    std::vector<Json> values_;       ///< elements of all open containers, outermost first
    std::vector<std::string> keys_;  ///< keys of the values_ that are object members
    std::vector<Container> stack_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source, const JsonOptions& options) {
    // nlohmann would treat a NUL byte as the end of input and ignore the rest.
    if (const size_t i = text.find('\0'); i != std::string_view::npos)
        throw_error("{} is not valid JSON: it has a zero byte at offset {}; is it UTF-16 instead of UTF-8?", source, i);
    JsonBuilder builder(source, options);
    const std::string sanitized = replace_lone_surrogates(text);
    const size_t lexer_bytes = 3 * find_max_quote_distance(text);
    charge_memory(lexer_bytes);
    Json::sax_parse(sanitized.empty() ? text : sanitized, &builder);
    refund_memory(lexer_bytes + sanitized.size());
    return builder.take_result();
}

bool is_truncated_json(std::string_view text) {
    struct ErrorLocator : nlohmann::detail::json_sax_acceptor<Json> {
        // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): the parser is a template over this type
        bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) {
            error_position = position;
            return false;
        }
        size_t error_position = 0;  ///< 1-based
    } locator;
    Json::sax_parse(text, &locator);
    return locator.error_position > text.size();
}

void clear_recursively(Json& value) noexcept {
    if (auto* const items = value.get_ptr<Json::array_t*>()) {
        for (Json& item : *items) clear_recursively(item);
    } else if (auto* const members = value.get_ptr<Json::object_t*>()) {
        for (auto& [key, member] : *members) clear_recursively(member);
    }
    value.clear();
}

std::string dump_json(const Json& value) {
    return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace runnel
