#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "grammar/partial_character.h"
#include "grammar/schema_node.h"
#include "grammar/syntax_options.h"

namespace runnel::grammar {

/// A prefix of an object key.
struct KeyPrefix {
    uint32_t first = 0;  ///< the declared properties [first, last) start with this prefix
    uint32_t last = 0;
    uint32_t byte_count = 0;
    bool may_be_declared = true;
    uint64_t hash = 0;
    uint64_t folded_hash = 0;                          ///< computed only if the object has aliases
    PartialCharacter partial;                          ///< tracked only in an undeclared name without quotes
    const AdditionalProperties* additional = nullptr;  ///< the undeclared names that the key may still match
    uint32_t dfa_state = 0;                            ///< in the DFA of `additional->names`
    std::vector<uint64_t> exhaustible_prefixes;        ///< hashes of the key's prefixes that few names share

    /// Returns a matcher for the rest of an undeclared name, or nullopt if the rest depends on earlier keys.
    std::optional<StringPrefix> get_suffix_matcher() const;

    bool operator==(const KeyPrefix&) const = default;
};

/// The parse state of an open bracket or tag. It accepts only input after which it can still be closed.
struct Container {
    /// BlockEnd follows a `</function>` that ends the call only if the block's end delimiter comes next.
    enum class Kind : uint8_t { Root, List, Tuple, Dict, Arguments, Calls, Function, Parameters, BlockEnd };
    /// In XML calls, Assignment is the position after `=`, where a name starts.
    enum class Expect : uint8_t { Item, Assignment, Value, Separator };

    /// The keys already used in a Dict, Arguments or Parameters container.
    struct UsedKeys {
        std::vector<bool> declared;
        std::vector<uint64_t> additional_hashes;     ///< a collision can only reject a valid key
        std::vector<uint64_t> exhaustible_prefixes;  ///< concatenated from all undeclared keys
    };

    bool is_keyed() const { return object != nullptr; }
    bool is_xml() const { return kind == Kind::Function || kind == Kind::Parameters; }
    bool expects_unquoted_key() const;
    char get_closing_bracket() const;

    bool can_add_item() const;
    bool can_close() const;

    /// Both functions return false, leaving the object invalid, if the byte or key is not allowed here.
    bool push_space(char byte, SyntaxOptions syntax);
    bool add_key(const KeyPrefix& key);

    void set_expected(Expect next);  ///< also resets the whitespace count

    // Key matching, in container_keys.cpp.

    /// Returns the empty prefixes: one for the declared and unconstrained names, and one for each NameSet.
    std::vector<KeyPrefix> make_key_prefixes() const;
    bool push_to_unquoted_key(KeyPrefix& key, char byte) const;
    bool push_to_key(KeyPrefix& key, char32_t code) const;
    bool can_key_accept(const KeyPrefix& key, CodePointRange range) const;
    bool is_key_complete(const KeyPrefix& key) const;

    bool accepts_any_key() const;
    bool is_unused_declared_key(std::string_view name) const;

    bool operator==(const Container&) const = default;

    Kind kind = Kind::Root;
    Expect expect = Expect::Item;
    uint8_t depth = 0;         ///< open brackets, including this one
    uint16_t space_count = 0;  ///< columns of whitespace since the last lexeme or newline
    bool has_newline = false;
    bool follows_unclosed_value = false;  ///< if so, this start tag must name a declared key and fill its line
    uint8_t parsed_types = 0;             ///< Property::parsed_types of the latest key
    uint32_t item_count = 0;              ///< includes the item in progress
    uint32_t required_count = 0;          ///< required keys seen
    const ArrayRule* array = nullptr;
    const ObjectRule* object = nullptr;         ///< Calls and Function: the tools by name
    const SchemaNode* value = nullptr;          ///< the schema of the next value
    std::shared_ptr<const UsedKeys> used_keys;  ///< null before the first key

private:
    bool can_add_optional_key() const;
    bool is_available(size_t property) const;
    bool can_add_from(const AdditionalProperties& group) const;
    bool is_declared_name(const KeyPrefix& key) const;
    void push_key_byte(KeyPrefix& key, char byte) const;
    bool is_viable_key(const KeyPrefix& key) const;
    bool has_unused_name(const KeyPrefix& key) const;
};

}  // namespace runnel::grammar
