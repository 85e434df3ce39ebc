#include <algorithm>

#include "base/utf8.h"
#include "grammar/container.h"

namespace runnel::grammar {
namespace {

const NameSet* get_name_set(const KeyPrefix& key) {
    return key.additional ? key.additional->names.get() : nullptr;
}

void set_dfa_state(KeyPrefix& key, uint32_t state) {
    key.dfa_state = state;
    if (state == Dfa::dead_state) {
        key.additional = nullptr;
    } else if (get_name_set(key)->suffix_counts[state] < NameSet::max_count) {
        key.exhaustible_prefixes.push_back(key.hash);
    }
}

}  // namespace

std::vector<KeyPrefix> Container::make_key_prefixes() const {
    const KeyPrefix empty{
        .last = static_cast<uint32_t>(object->properties.size()), .hash = hash_key(""), .folded_hash = hash_key("")};
    std::vector<KeyPrefix> prefixes = {empty};
    for (const AdditionalProperties& group : object->additional) {
        if (!can_add_from(group) || follows_unclosed_value) continue;
        KeyPrefix& key = group.names ? prefixes.emplace_back(empty) : prefixes.front();
        key.additional = &group;
        if (!group.names) continue;
        key.may_be_declared = false;
        key.hash = hash_key("/", key.hash + (&group - object->additional.data()));  // one seed per NameSet
        set_dfa_state(key, 0);
    }
    return prefixes;
}

void Container::push_key_byte(KeyPrefix& key, char byte) const {
    const auto begin = object->properties.begin();
    const auto get_next_byte = [&key](const Property& property) {
        return key.byte_count < property.name.size() ? static_cast<unsigned char>(property.name[key.byte_count]) : -1;
    };
    const int byte_value = static_cast<unsigned char>(byte);
    const auto matches = std::ranges::equal_range(begin + key.first, begin + key.last, byte_value, {}, get_next_byte);
    key.first = matches.begin() - begin;
    key.last = matches.end() - begin;
    ++key.byte_count;
    key.hash = hash_key({&byte, 1}, key.hash);
    if (object->aliases.empty()) return;
    const char folded = fold_name_byte(byte);
    key.folded_hash = hash_key({&folded, 1}, key.folded_hash);
}

bool Container::push_to_unquoted_key(KeyPrefix& key, char byte) const {
    if (is_ascii(byte) && !key.partial.empty()) return false;
    const bool is_regular = is_xml() || (kind == Kind::Calls ? is_tool_name_byte(byte) : is_name_byte(byte));
    if (is_ascii(byte) && is_regular) return push_to_key(key, byte);
    push_key_byte(key, byte);
    // After the shared prefix of `Add Row` and `Add Column`, an undeclared name must remain possible.
    const bool may_be_undeclared =
        is_ascii(byte) ? kind == Kind::Calls && byte != '(' && key.first < key.last
                       : key.additional && !key.additional->names && key.partial.push_byte(byte).has_value();
    if (!may_be_undeclared) {
        key.additional = nullptr;
        key.partial = {};
    }
    return is_viable_key(key);
}

bool Container::push_to_key(KeyPrefix& key, char32_t code) const {
    std::string bytes;
    utf8::append(bytes, code);
    for (const char byte : bytes) push_key_byte(key, byte);
    if (const NameSet* names = get_name_set(key)) set_dfa_state(key, names->dfa.get_next_state(key.dfa_state, code));
    return is_viable_key(key);
}

bool Container::is_viable_key(const KeyPrefix& key) const {
    if (has_unused_name(key)) return true;
    for (size_t i = key.first; i < key.last && key.may_be_declared; ++i) {
        if (is_available(i)) return true;
    }
    return false;
}

/// Returns whether an unused undeclared name starts with `key`.
bool Container::has_unused_name(const KeyPrefix& key) const {
    const NameSet* names = get_name_set(key);
    if (!names) return key.additional != nullptr;
    if (names->suffix_counts[key.dfa_state] == NameSet::max_count) return true;
    size_t used_count = used_keys ? std::ranges::count(used_keys->exhaustible_prefixes, key.hash) : 0;
    for (size_t i = key.first; i < key.last; ++i) used_count += names->dfa.accepts(object->properties[i].name) ? 1 : 0;
    return used_count < names->suffix_counts[key.dfa_state];
}

bool Container::can_key_accept(const KeyPrefix& key, CodePointRange range) const {
    if (const NameSet* names = get_name_set(key)) {
        // A character fails only because of a used or declared name, so this loop tries few characters.
        for (const Dfa::Edge& edge : find_edges_from(names->dfa[key.dfa_state].edges, range.first)) {
            const char32_t last = std::min(edge.range.last, range.last);
            for (char32_t code = std::max(edge.range.first, range.first); code <= last; ++code) {
                if (KeyPrefix next = key; push_to_key(next, code)) return true;
            }
        }
        return false;
    }
    if (key.additional) return true;
    for (size_t i = key.first; i < key.last; ++i) {
        const std::string_view rest = std::string_view(object->properties[i].name).substr(key.byte_count);
        if (rest.empty() || !is_available(i)) continue;
        const char32_t next = utf8::decode(rest).code_point;
        if (range.first <= next && next <= range.last) return true;
    }
    return false;
}

bool Container::is_key_complete(const KeyPrefix& key) const {
    if (is_declared_name(key)) return key.may_be_declared && is_available(key.first);
    if (!key.additional || !key.partial.empty()) return false;
    if (const NameSet* names = get_name_set(key); names && !names->dfa[key.dfa_state].accepting) return false;
    return !used_keys || !std::ranges::contains(used_keys->additional_hashes, key.hash);
}

bool Container::add_key(const KeyPrefix& key) {
    if (!is_key_complete(key)) return false;
    const Property* property = is_declared_name(key) ? &object->properties[key.first] : nullptr;
    if (const auto alias = object->aliases.find(key.folded_hash); !property && alias != object->aliases.end()) {
        property = &object->properties[alias->second];
    }
    value = property ? property->value : key.additional->value;
    parsed_types = property ? property->parsed_types : key.additional->parsed_types;
    ++item_count;
    set_expected(kind == Kind::Calls || is_xml() ? Expect::Value : Expect::Assignment);
    if (kind == Kind::Calls || kind == Kind::Function) return true;  // a tool may be called twice

    UsedKeys updated = used_keys ? *used_keys : UsedKeys{std::vector<bool>(object->properties.size())};
    if (property) {
        updated.declared[key.first] = true;
        if (property->required) ++required_count;
    } else {
        updated.additional_hashes.push_back(key.hash);
        std::ranges::copy(key.exhaustible_prefixes, std::back_inserter(updated.exhaustible_prefixes));
    }
    used_keys = std::make_shared<const UsedKeys>(std::move(updated));
    return true;
}

bool Container::accepts_any_key() const {
    return !follows_unclosed_value && !object->additional.empty() && !object->additional[0].names &&
           can_add_from(object->additional[0]);
}

bool Container::is_unused_declared_key(std::string_view name) const {
    const Property* property = object->find_declared(name);
    return property && !name.empty() && !(used_keys && used_keys->declared[property - object->properties.data()]);
}

std::optional<StringPrefix> KeyPrefix::get_suffix_matcher() const {
    if (!additional || (additional->names && additional->names->is_exhaustible)) return std::nullopt;
    return additional->names ? StringPrefix(additional->names->dfa, dfa_state) : StringPrefix();
}

bool Container::can_add_from(const AdditionalProperties& group) const {
    return is_satisfiable(*group.value) && can_add_optional_key();
}

bool Container::is_declared_name(const KeyPrefix& key) const {
    return key.first < key.last && object->properties[key.first].name.size() == key.byte_count;
}

}  // namespace runnel::grammar
