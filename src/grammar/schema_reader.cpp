#include "grammar/schema_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "grammar/formats.h"
#include "grammar/reference_resolver.h"
#include "grammar/regex.h"
#include "grammar/schema_document.h"

namespace runnel::grammar {
namespace {

constexpr size_t max_pattern_units = 400'000;
constexpr uint32_t max_hostname_length = 253;

const Json* find_member(const Json& object, const std::string& key) {
    const auto found = object.find(key);
    return found != object.end() ? &*found : nullptr;
}

const std::string& require_string(const Json& value) {
    if (!value.is_string()) throw_error("expected a string, got {}", value.type_name());
    return value.get_ref<const std::string&>();
}

const Json::object_t& require_object(const Json& value) {
    if (!value.is_object()) throw_error("expected an object, got {}", value.type_name());
    return value.get_ref<const Json::object_t&>();
}

const Json::array_t& require_array(const Json& value) {
    if (!value.is_array()) throw_error("expected an array, got {}", value.type_name());
    return value.get_ref<const Json::array_t&>();
}

uint32_t parse_count(const Json& value) {
    const double count = value.is_number() ? value.get<double>() : -1;
    if (count < 0 || count != std::floor(count)) throw_error("expected a non-negative integer");
    return static_cast<uint32_t>(std::min<double>(count, no_limit));
}

NumberBound parse_bound(const Json& value, bool exclusive) {
    if (!value.is_number()) throw_error("expected a number, got {}", value.type_name());
    NumberBound bound{value.get<double>(), std::nullopt, exclusive};
    if (!value.is_number_integer()) return bound;
    bound.exact_integer = value.is_number_unsigned() ? Int128{value.get<uint64_t>()} : Int128{value.get<int64_t>()};
    return bound;
}

unsigned parse_types(const Json& value) {
    if (value.is_array()) {
        unsigned mask = 0;
        for (const Json& name : value) mask |= parse_types(name);
        return mask;
    }
    const std::string& name = require_string(value);
    if (name == "null") return types::null;
    if (name == "boolean") return types::true_value | types::false_value;
    if (name == "integer") return types::integer;
    if (name == "number") return types::number;
    if (name == "string") return types::string;
    if (name == "array") return types::array;
    if (name == "object") return types::object;
    throw_error("\"{}\" is not a type", utf8::truncate(name, 60));
}

/// Returns, for each `oneOf` branch, whether it is a constant that differs from the constants of all other branches.
std::vector<bool> find_distinct_constants(const Json::array_t& branches) {
    std::map<Json, size_t> first_indices;
    std::vector<bool> distinct(branches.size());
    for (size_t i = 0; i < branches.size(); ++i) {
        const Json* value = find_member(branches[i], "const");
        const Json* listed = find_member(branches[i], "enum");
        if (!value && listed && listed->is_array() && listed->size() == 1) value = &listed->front();
        if (!value || !value->is_primitive() || find_member(branches[i], "nullable")) continue;
        const auto [first, is_new] = first_indices.emplace(*value, i);
        distinct[first->second] = is_new;
    }
    return distinct;
}

bool is_annotation(std::string_view keyword) {
    constexpr auto annotations =
        std::to_array<std::string_view>({"$schema", "$id", "$comment", "title", "description", "default", "examples",
                                         "deprecated", "readOnly", "writeOnly", "nullable"});
    return keyword.starts_with("x-") || std::ranges::contains(annotations, keyword);
}

/// Returns whether `key` is not a constraining keyword, but may validly have a value that resembles a schema.
bool may_contain_schema(std::string_view key) {
    constexpr auto keys = std::to_array<std::string_view>({"$defs", "definitions", "components", "then", "else",
                                                           "contentSchema", "default", "example", "examples",
                                                           "discriminator", "xml", "externalDocs", "errorMessage"});
    return key.starts_with("x-") || std::ranges::contains(keys, key);
}

class SchemaReader {
public:
    SchemaReader(const Json& root, Enforcement enforcement, bool is_output, PatternCache& patterns, WorkBudget& budget)
        : root_(root),
          enforcement_(enforcement),
          is_output_(is_output),
          patterns_(patterns),
          budget_(budget),
          references_(root, budget) {}

    SchemaGraph read() {
        graph_.root = intern_schema(root_);
        // A worklist replaces recursion, because a chain of references can be as long as the request.
        while (!pending_.empty()) {
            const auto [json, id] = pending_.back();
            pending_.pop_back();
            read_keywords(*json, graph_.schemas[id]);
        }
        for (const auto& [name, value] : misplaced_schemas_) {
            if (contains_interned_schema(*value)) continue;
            throw InvalidSchemaError(std::format(
                R"(the schema under the key "{}" constrains nothing: expected it under a keyword such as "properties")",
                utf8::truncate(name, 60)));
        }
        return std::move(graph_);
    }

private:
    struct Entry {
        std::string_view name;  ///< a keyword of `schema`
        const Json& value;
        const Json& schema;
    };
    using Handler = void (SchemaReader::*)(const Entry&, Keywords&);

    /// Returns the handlers by keyword; null means unsupported. JSON Schema treats all other keywords as annotations.
    static const std::map<std::string_view, Handler>& get_handlers() {
        static const auto table = [] {
            std::map<std::string_view, Handler> by_name;
            const auto add = [&by_name](Handler handler, std::initializer_list<std::string_view> names) {
                for (const std::string_view name : names) by_name[name] = handler;
            };
            add(&SchemaReader::read_general, {"type", "$ref", "allOf", "anyOf", "const", "enum"});
            add(&SchemaReader::read_one_of, {"oneOf"});
            add(&SchemaReader::read_not, {"not"});
            add(&SchemaReader::read_if, {"if"});
            add(&SchemaReader::read_dependencies, {"dependencies", "dependentRequired", "dependentSchemas"});
            add(&SchemaReader::read_number,
                {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
            add(&SchemaReader::read_string, {"minLength", "maxLength", "pattern"});
            add(&SchemaReader::read_format, {"format"});
            add(&SchemaReader::read_array,
                {"prefixItems", "items", "additionalItems", "minItems", "maxItems", "uniqueItems"});
            add(&SchemaReader::read_object, {"properties", "patternProperties", "additionalProperties", "propertyNames",
                                             "required", "minProperties", "maxProperties"});
            add(nullptr, {"$dynamicRef", "$recursiveRef", "contains", "unevaluatedItems", "unevaluatedProperties"});
            return by_name;
        }();
        return table;
    }

    /// Returns whether `value` has a keyword with a plausible value, unlike the annotation `{"type": "textarea"}`.
    static bool is_schema(const Json& value) {
        constexpr std::array type_names = {"null", "boolean", "integer", "number", "string", "array", "object"};
        return value.is_object() && std::ranges::any_of(require_object(value), [&](const auto& member) {
                   const auto& [name, argument] = member;
                   if (name == "type" && argument.is_string())
                       return std::ranges::contains(type_names, require_string(argument));
                   return name == "$ref" || name == "const" ||
                          (get_handlers().contains(name) && (argument.is_structured() || argument.is_number()));
               });
    }

    /// Records the value of an unknown key or annotation if it is a schema or a map of schemas.
    void record_misplaced_schema(std::string_view name, const Json& value) {
        if (!is_output_ || enforcement_ == Enforcement::NoConditions || !value.is_object() || may_contain_schema(name))
            return;
        if (is_schema(value) || std::any_of(value.begin(), value.end(), is_schema))
            misplaced_schemas_.emplace_back(name, &value);
    }

    bool contains_interned_schema(const Json& value) const {
        const auto recurse = [this](const Json& child) { return contains_interned_schema(child); };
        return ids_.contains(&value) || (value.is_structured() && std::any_of(value.begin(), value.end(), recurse));
    }

    /// Records that the schema `id` only refers to `target`. Throws InvalidSchemaError if that closes a cycle.
    void record_alias(SchemaId id, SchemaId target) {
        for (; aliases_.contains(target); budget_.spend_units(1)) target = aliases_[target];
        if (target == id) throw InvalidSchemaError(R"(a "$ref" cycle without another keyword constrains nothing)");
        aliases_[id] = target;
    }

    SchemaId add_schema(Keywords keywords) { return graph_.add_schema(std::move(keywords), budget_); }

    SchemaId intern_schema(const Json& json) {
        if (json.is_boolean()) return add_schema({.types = json == true ? types::all : 0});
        if (!json.is_object()) {
            if (enforcement_ == Enforcement::Strict || is_output_) {
                throw InvalidSchemaError(std::format("expected a schema, got {}", json.type_name()));
            }
            if (!keyword_.empty()) graph_.ignored_keywords.insert(keyword_);
            return add_schema({.is_approximate = true});
        }
        if (const auto known = ids_.find(&json); known != ids_.end()) return known->second;
        const SchemaId id = add_schema({});
        ids_.emplace(&json, id);
        pending_.emplace_back(&json, id);
        return id;
    }

    std::vector<SchemaId> intern_schemas(const Json& list) {
        std::vector<SchemaId> ids;
        for (const Json& json : require_array(list)) ids.push_back(intern_schema(json));
        return ids;
    }

    void read_keywords(const Json& schema, Keywords& keywords) {
        bool ignored_patterns = false;
        size_t keyword_count = 0;
        for (const auto& [name, value] : require_object(schema)) {
            budget_.spend_units(1);
            const auto handler = get_handlers().find(name);
            if (handler == get_handlers().end()) {
                record_misplaced_schema(name, value);
                continue;
            }
            keyword_ = handler->first;
            try {
                if (!handler->second) throw_error("the keyword is not supported");
                (this->*handler->second)({keyword_, value, schema}, keywords);
                if (name != "format" || keywords.implied_types != 0) ++keyword_count;
                keywords.implied_types |= get_implied_types(handler->second);
                keywords.has_explicit_type |= name == "type" || name == "enum" || name == "const";
            } catch (const Error& error) {
                budget_.spend_units(0);
                const bool is_essential = name == "$ref" || name == "type" || name == "enum" || name == "properties";
                const bool is_invalid = dynamic_cast<const InvalidSchemaError*>(&error) || (is_output_ && is_essential);
                const std::string message = std::format("\"{}\" cannot be enforced: {}", name, error.what());
                if (is_invalid) throw InvalidSchemaError(message);
                if (enforcement_ == Enforcement::Strict) throw Error(message);
                graph_.ignored_keywords.insert(keyword_);
                if (!is_output_) ++keyword_count;
                keywords.is_approximate = true;
                ignored_patterns |= name == "patternProperties";
            }
        }
        budget_.spend_units(0);  // rethrows budget exhaustion, which must not count as one ignored keyword
        if (keyword_count == 0 && &schema == &root_ && enforcement_ != Enforcement::NoConditions)
            require_annotations_only();
        if (is_output_ && keyword_count == 1 && keywords.all_of.size() == 1)
            record_alias(ids_.at(&schema), keywords.all_of[0]);
        if (ignored_patterns) keywords.additional_properties = add_schema({});  // accept the names that they allowed
        if (const Json* nullable = find_member(schema, "nullable"); nullable && *nullable == true) {
            const SchemaId non_null = add_schema(std::exchange(keywords, {}));
            keywords.any_of.push_back({non_null, add_schema({.types = types::null})});
        }
    }

    static unsigned get_implied_types(Handler read) {
        if (read == &SchemaReader::read_number) return types::number;
        if (read == &SchemaReader::read_string) return types::string;
        if (read == &SchemaReader::read_array) return types::array;
        return read == &SchemaReader::read_object ? types::object : 0;
    }

    /// Throws InvalidSchemaError if the root, which has no usable keyword, has keys that suggest a malformed schema.
    void require_annotations_only() const {
        for (const auto& [name, value] : require_object(root_)) {
            if (is_annotation(name) || (!is_output_ && get_handlers().contains(name))) continue;
            throw InvalidSchemaError(
                std::format(R"(the object with the key "{}" constrains nothing: expected a JSON Schema such as )"
                            R"({{"type": "object", "properties": ...}}, or {{}} for any value)",
                            utf8::truncate(name, 60)));
        }
    }

    void read_general(const Entry& entry, Keywords& keywords) {
        const auto& [name, value, schema] = entry;
        if (name == "type") {
            keywords.types &= parse_types(value);
        } else if (name == "$ref") {
            keywords.all_of.push_back(intern_schema(references_.resolve(schema, require_string(value))));
        } else if (name == "allOf") {
            keywords.all_of.append_range(intern_schemas(value));
        } else if (name == "anyOf") {
            keywords.any_of.push_back(intern_schemas(value));
        } else if (name == "const") {
            keywords.all_of.push_back(add_constant(value));
        } else {
            keywords.any_of.push_back(add_enum(require_array(value)));
        }
    }

    /// Throws Error under Enforcement::NoConditions.
    void record_condition() {
        if (enforcement_ == Enforcement::NoConditions) throw_error("the schema is too complex");
        graph_.has_conditions = true;
    }

    /// Rewrites `oneOf` as an `anyOf` in which each branch also negates the other branches.
    void read_one_of(const Entry& entry, Keywords& keywords) {
        const std::vector<SchemaId> branches = intern_schemas(entry.value);
        std::vector<SchemaId>& choices = keywords.any_of.emplace_back(branches);
        // OpenAPI's discriminator, which Pydantic emits, is required even if every branch has a default for it.
        const Json* discriminator = find_member(entry.schema, "discriminator");
        if (const Json* tag = discriminator ? find_member(*discriminator, "propertyName") : nullptr) {
            keywords.required.push_back(require_string(*tag));
        }
        const std::vector<bool> is_distinct = find_distinct_constants(require_array(entry.value));
        if (branches.size() < 2 || std::ranges::all_of(is_distinct, std::identity())) return;
        record_condition();
        for (size_t i = 0; i < branches.size(); ++i) {
            Keywords exclusive{.all_of = {branches[i]}};
            for (size_t j = 0; j < branches.size(); ++j) {
                if (j == i || (is_distinct[i] && is_distinct[j])) continue;
                exclusive.none_of.push_back({branches[j], entry.name});
            }
            budget_.spend_units(exclusive.none_of.size() + branches.size() / 64);
            choices[i] = add_schema(std::move(exclusive));
        }
    }

    void read_not(const Entry& entry, Keywords& keywords) {
        if (entry.value == true || entry.value == Json::object()) {
            keywords.types = 0;
            return;
        }
        record_condition();
        keywords.none_of.push_back({intern_schema(entry.value), entry.name});
    }

    void read_if(const Entry& entry, Keywords& keywords) {
        const Json* then_schema = find_member(entry.schema, "then");
        const Json* else_schema = find_member(entry.schema, "else");
        if (!then_schema && !else_schema) return;
        record_condition();
        const SchemaId condition = intern_schema(entry.value);
        Keywords then_branch{.all_of = {condition}};
        Keywords else_branch{.none_of = {{condition, entry.name}}};
        if (then_schema) then_branch.all_of.push_back(intern_schema(*then_schema));
        if (else_schema) else_branch.all_of.push_back(intern_schema(*else_schema));
        keywords.any_of.push_back({add_schema(std::move(then_branch)), add_schema(std::move(else_branch))});
    }

    void read_dependencies(const Entry& entry, Keywords& keywords) {
        for (const auto& [name, dependency] : require_object(entry.value)) {
            record_condition();
            Keywords present{.types = types::object, .required = {name}};
            if (dependency.is_array()) {
                for (const Json& required_name : dependency) present.required.push_back(require_string(required_name));
            } else {
                present.all_of.push_back(intern_schema(dependency));
            }
            const SchemaId absent = add_schema({.properties = {{name, add_schema({.types = 0})}}});
            keywords.any_of.push_back({absent, add_schema(std::move(present))});
        }
    }

    // NOLINTNEXTLINE(readability-convert-member-functions-to-static): used as a Handler
    void read_number(const Entry& entry, Keywords& keywords) {
        const auto& [name, value, schema] = entry;
        NumberLimits& limits = keywords.number;
        if (name == "minimum" || name == "maximum") {
            // In draft 4, exclusiveMinimum and exclusiveMaximum are booleans that modify these keywords.
            const Json* flag = find_member(schema, name == "minimum" ? "exclusiveMinimum" : "exclusiveMaximum");
            (name == "minimum" ? limits.lower : limits.upper).push_back(parse_bound(value, flag && *flag == true));
        } else if (name == "multipleOf") {
            limits.divisors.push_back(Divisor::from_double(parse_bound(value, false).value));
        } else if (!value.is_boolean()) {
            (name == "exclusiveMinimum" ? limits.lower : limits.upper).push_back(parse_bound(value, true));
        }
    }

    void read_string(const Entry& entry, Keywords& keywords) {
        if (entry.name == "minLength") {
            keywords.min_length = parse_count(entry.value);
        } else if (entry.name == "maxLength") {
            keywords.max_length = std::min(keywords.max_length, parse_count(entry.value));
        } else {
            keywords.patterns.push_back(compile_pattern(require_string(entry.value)));
        }
    }

    void read_format(const Entry& entry, Keywords& keywords) {
        const std::string& format = require_string(entry.value);
        const Json* type = find_member(entry.schema, "type");
        if (type && (parse_types(*type) & types::string) == 0) return;  // a numeric format such as int64
        // Zod emits a `pattern` next to every format, including its nonstandard ones.
        const Json* pattern = find_member(entry.schema, "pattern");
        const std::optional<std::string_view> text = find_format_pattern(format);
        if (!text && !pattern) {
            if (format == "regex") throw_error("\"regex\" is not supported");
            graph_.ignored_keywords.insert(entry.name);  // JSON Schema treats a custom format as an annotation
        }
        if (text) keywords.implied_types |= types::string;
        if (!text || text->empty()) return;
        const std::shared_ptr<const Dfa> dfa = compile_pattern(*text);
        if (pattern && dfa->intersect_with(*compile_pattern(require_string(*pattern)), budget_).empty()) return;
        keywords.patterns.push_back(dfa);
        keywords.is_approximate = true;
        if (format.ends_with("hostname")) keywords.max_length = std::min(keywords.max_length, max_hostname_length);
    }

    void read_array(const Entry& entry, Keywords& keywords) {
        const auto& [name, value, schema] = entry;
        if (name == "prefixItems" || (name == "items" && value.is_array())) {
            keywords.prefix_items = intern_schemas(value);
        } else if (name == "items") {
            keywords.items = intern_schema(value);
        } else if (name == "additionalItems") {
            const Json* items = find_member(schema, "items");
            if (items && items->is_array()) keywords.items = intern_schema(value);
        } else if (name == "minItems") {
            keywords.min_items = parse_count(value);
        } else if (name == "maxItems") {
            keywords.max_items = parse_count(value);
        } else if (value != false) {
            throw_error("the keyword is not supported");
        }
    }

    void read_object(const Entry& entry, Keywords& keywords) {
        const auto& [name, value, schema] = entry;
        if (name == "properties") {
            for (const auto& [key, json] : require_object(value)) keywords.properties.emplace(key, intern_schema(json));
            keywords.declares_properties |= !value.empty();
        } else if (name == "patternProperties") {
            record_condition();
            for (const auto& [names, subschema] : require_object(value)) {
                keywords.pattern_properties.push_back({compile_pattern(names), intern_schema(subschema)});
            }
            keywords.declares_properties |= !value.empty();
        } else if (name == "additionalProperties") {
            keywords.additional_properties = intern_schema(value);
        } else if (name == "propertyNames") {
            record_condition();
            const SchemaId names = intern_schema(value);
            keywords.property_names =
                add_schema({.types = types::string, .all_of = {names}, .has_explicit_type = true});
        } else if (name == "required") {
            for (const Json& key : require_array(value)) keywords.required.push_back(require_string(key));
        } else {
            (name == "minProperties" ? keywords.min_properties : keywords.max_properties) = parse_count(value);
        }
    }

    std::shared_ptr<const Dfa> compile_pattern(std::string_view text) {
        if (const auto known = patterns_.find(text); known != patterns_.end()) return known->second;
        WorkBudget budget(max_pattern_units, &budget_);
        return patterns_[std::string(text)] = std::make_shared<const Dfa>(compile_regex(text, budget));
    }

    SchemaId add_string_enum(std::vector<std::string> list) {
        auto dfa = std::make_shared<const Dfa>(Dfa::from_strings(std::move(list), budget_));
        return add_schema({.types = types::string, .patterns = {std::move(dfa)}});
    }

    /// Returns the alternatives of an `enum`. Its strings share one DFA, so their number does not slow down matching.
    std::vector<SchemaId> add_enum(const Json::array_t& values) {
        std::vector<SchemaId> ids;
        std::vector<std::string> strings;
        for (const Json& value : values) {
            value.is_string() ? strings.push_back(require_string(value)) : ids.push_back(add_constant(value));
        }
        if (!strings.empty()) ids.push_back(add_string_enum(std::move(strings)));
        return ids;
    }

    SchemaId add_constant(const Json& value) {
        if (value.is_string()) return add_string_enum({require_string(value)});
        Keywords keywords{.types = types::null};
        if (value.is_boolean()) {
            keywords.types = value == true ? types::true_value : types::false_value;
        } else if (value.is_number()) {
            keywords.types = value.is_number_float() ? types::number : types::integer;
            keywords.number.lower = keywords.number.upper = {parse_bound(value, false)};
        } else if (value.is_array()) {
            keywords.types = types::array;
            keywords.min_items = keywords.max_items = value.size();
            for (const Json& item : value) keywords.prefix_items.push_back(add_constant(item));
        } else if (value.is_object()) {
            keywords.types = types::object;
            keywords.max_properties = value.size();
            for (const auto& [name, member] : require_object(value)) {
                keywords.properties.emplace(name, add_constant(member));
                keywords.required.push_back(name);
            }
        }
        return add_schema(std::move(keywords));
    }

    const Json& root_;
    Enforcement enforcement_;
    bool is_output_;
    PatternCache& patterns_;
    WorkBudget& budget_;
    ReferenceResolver references_;
    SchemaGraph graph_;
    std::string_view keyword_;  ///< the keyword being read
    std::unordered_map<const Json*, SchemaId> ids_;
    std::vector<std::pair<const Json*, SchemaId>> pending_;
    std::vector<std::pair<std::string_view, const Json*>>
        misplaced_schemas_;  ///< valid only if a `$ref` points into them
    std::unordered_map<SchemaId, SchemaId> aliases_;
};

}  // namespace

SchemaGraph read_schema(const Json& root, RootKind root_kind, Enforcement enforcement, PatternCache& patterns,
                        WorkBudget& budget) {
    SchemaGraph graph = SchemaReader(root, enforcement, root_kind == RootKind::Value, patterns, budget).read();
    if (root_kind == RootKind::Value) return graph;
    // Wrap the root instead of changing it, because a `$ref` to the root denotes an ordinary value.
    Keywords arguments{.types = types::object, .all_of = {graph.root}, .has_explicit_type = true};
    arguments.declares_properties = root.contains("properties") && root["properties"].empty();
    graph.root = graph.add_schema(std::move(arguments), budget);
    return graph;
}

}  // namespace runnel::grammar
