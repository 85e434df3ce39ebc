#include "grammar/reference_resolver.h"

#include <algorithm>
#include <filesystem>

#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "grammar/lexical.h"
#include "grammar/schema_document.h"

namespace runnel::grammar {
namespace {

/// A '%' without two hexadecimal digits is kept literally, because handwritten schemas contain it.
std::string percent_decode(std::string_view text) {
    std::string decoded;
    for (size_t i = 0; i < text.size(); ++i) {
        const bool may_escape = text[i] == '%' && i + 2 < text.size();
        const std::optional<unsigned> high = may_escape ? parse_digit(text[i + 1], 16) : std::nullopt;
        const std::optional<unsigned> low = may_escape ? parse_digit(text[i + 2], 16) : std::nullopt;
        decoded += high && low ? static_cast<char>(*high * 16 + *low) : text[i];
        if (high && low) i += 2;
    }
    return decoded;
}

/// Decodes one JSON Pointer segment of a URI fragment. Percent-decoding comes first: it can produce `~0` or `~1`.
std::string decode_pointer_segment(std::string_view encoded) {
    const std::string segment = percent_decode(encoded);
    std::string name;
    for (size_t i = 0; i < segment.size(); ++i) {
        const bool is_escape = segment.compare(i, 2, "~0") == 0 || segment.compare(i, 2, "~1") == 0;
        name += !is_escape ? segment[i] : segment[++i] == '0' ? '~' : '/';
    }
    return name;
}

/// Resolves `uri` against `base` and removes its fragment. The result is only a lookup key: it has "/" for "//".
std::string resolve_uri(std::string_view base, std::string_view uri) {
    uri = uri.substr(0, uri.find('#'));
    if (uri.empty()) return std::string(base);
    const size_t origin_size = base.contains(":/") ? base.find('/', base.find(":/") + 2) : 0;
    const bool has_scheme = uri.find(':') < uri.find('/');
    base = base.substr(0, has_scheme ? 0 : uri.starts_with('/') ? origin_size : base.rfind('/') + 1);
    return std::filesystem::path(std::string(base).append(uri)).lexically_normal().generic_string();
}

std::string_view get_fragment(std::string_view uri) {
    return uri.contains('#') ? uri.substr(uri.find('#') + 1) : "";
}

}  // namespace

const Json& ReferenceResolver::resolve(const Json& schema, std::string_view reference) {
    if (targets_.empty()) index_identifiers(root_, targets_.emplace("", &root_).first->first);
    const std::string uri = resolve_uri(base_uris_.at(&schema), reference);
    budget_.spend_units(uri.size() / 16);
    if (!targets_.contains(uri)) {
        throw_error("expected a reference into this schema, got \"{}\"", utf8::truncate(reference, 200));
    }
    const std::string_view fragment = get_fragment(reference);
    const Json* target = fragment.empty() || fragment.starts_with('/') ? follow_pointer(targets_[uri], fragment)
                                                                       : targets_[uri + '#' + percent_decode(fragment)];
    // Bundled schemas often keep pointers that are relative to the root, although a subschema has an `$id`.
    if (!target && reference.starts_with("#/")) target = follow_pointer(&root_, fragment);
    if (!target) throw InvalidSchemaError(std::format("there is nothing at \"{}\"", utf8::truncate(reference, 200)));
    return *target;
}

void ReferenceResolver::index_identifiers(const Json& value, std::string_view base_uri) {
    if (!value.is_structured()) return;
    for (const std::string_view key : {"$id", "$anchor", "$dynamicAnchor"}) {
        const auto member = value.find(key);
        if (member == value.end() || !member->is_string()) continue;
        const std::string_view text = member->get_ref<const std::string&>();
        budget_.spend_units(1 + base_uri.size() + text.size());
        if (key == "$id") base_uri = targets_.emplace(resolve_uri(base_uri, text), &value).first->first;
        targets_.emplace(std::format("{}#{}", base_uri, key == "$id" ? get_fragment(text) : text), &value);
    }
    if (value.contains("$ref")) base_uris_[&value] = base_uri;
    for (const Json& child : value) index_identifiers(child, base_uri);
}

const Json* ReferenceResolver::follow_pointer(const Json* target, std::string_view pointer) {
    for (std::string_view rest = pointer; target && !rest.empty();) {
        const std::string_view segment = rest.substr(1, rest.find('/', 1) - 1);
        rest.remove_prefix(1 + segment.size());
        const std::string name = decode_pointer_segment(segment);
        budget_.spend_units(1);
        if (target->is_array()) {
            const bool is_index = !name.empty() && name.size() < 9 && std::all_of(name.begin(), name.end(), is_digit);
            target = is_index && std::stoul(name) < target->size() ? &(*target)[std::stoul(name)] : nullptr;
        } else {
            target = find_member(*target, name);
        }
    }
    return target;
}

const Json* ReferenceResolver::find_member(const Json& object, std::string_view key) {
    if (!object.is_object()) return nullptr;
    const auto [index, is_new] = indices_.try_emplace(&object);
    if (is_new) {
        budget_.spend_units(object.size());
        for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) index->second[name] = &value;
    }
    const auto found = index->second.find(key);
    return found != index->second.end() ? found->second : nullptr;
}

}  // namespace runnel::grammar
