#include <functional>
#include <set>

#include "base/utf8.h"
#include "grammar/parameter_types.h"
#include "grammar/regex.h"
#include "grammar/schema_node_store.h"
#include "grammar/tags.h"

namespace runnel::grammar {
namespace {

class XmlCallGrammar final : public ToolCallGrammar {
public:
    XmlCallGrammar(std::span<const ToolSchema> tools, const ToolCallOptions& options) : lenient_(options.lenient) {
        std::set<std::string_view> names;
        for (const ToolSchema& tool : tools) {
            if (!is_tag_name(tool.name)) {
                throw_error(
                    R"(this model cannot call the tool "{}": a name must not contain '<', '>' or control characters)",
                    utf8::truncate(tool.name, 200));
            }
            if (!names.insert(tool.name).second) continue;
            const auto adapt = std::bind_front(&XmlCallGrammar::adapt_arguments, this);
            tools_.properties.push_back({tool.name, &store_.add_arguments(tool, lenient_, adapt)});
        }
        index_properties(tools_, is_tag_name);
        if (options.allows_undeclared_tools) store_.add_undeclared_tools(tools_, tools);
    }

    Matcher make_matcher() const override {
        Matcher matcher;
        matcher.add_xml_call(tools_, lenient_);
        return matcher;
    }

    Matcher make_undelimited_matcher() const override { return {}; }
    size_t get_cost() const override { return store_.get_cost(); }
    IgnoredKeywords get_ignored_keywords() const override { return store_.get_ignored_keywords(); }

private:
    /// Returns the alternatives of `arguments` that XML can express, annotated with each parameter's `parsed_types`.
    const SchemaNode& adapt_arguments(const SchemaNode& arguments) {
        const ParameterTypes types(arguments);
        SchemaNode adapted;
        for (ObjectRule rule : arguments.objects) {
            store_.spend_units(4 * types.get_declared().size());
            declare_missing_properties(rule, types);
            for (Property& property : rule.properties) property.parsed_types = types.get_types(property.name);
            for (AdditionalProperties& group : rule.additional) {
                if (!group.value->strings.empty()) group.value = &restrict_to_strings(*group.value);
                group.parsed_types = types.get_undeclared_types();
            }
            index_properties(rule, is_tag_name);
            if (rule.can_be_arguments) add_without_sole_wrapper(std::move(rule), types, adapted);
        }
        if (adapted.objects.empty() && !arguments.objects.empty()) {
            throw_error(
                "this model cannot write a parameter whose name is empty or contains '<', '>' or a control character");
        }
        if (lenient_) {
            ObjectRule wrapper{.min_properties = 1, .max_properties = 1};
            for (const std::string_view key : wrapper_keys) {
                if (types.is_wrapper(key)) wrapper.properties.push_back({std::string(key), &arguments});
            }
            index_properties(wrapper, is_tag_name);
            adapted.objects.push_back(std::move(wrapper));
        }
        return store_.add_node(std::move(adapted));
    }

    /// Adds `rule`, except for the calls whose sole parameter the parser would unwrap into unchecked arguments.
    void add_without_sole_wrapper(ObjectRule rule, const ParameterTypes& types, SchemaNode& adapted) {
        std::vector<Property> wrappers;
        for (const std::string_view key : wrapper_keys) {
            const AdditionalProperties* group = types.is_wrapper(key) ? rule.find_additional(key) : nullptr;
            if (!group || group->value->strings.empty() || rule.required_count > 0) continue;
            SchemaNode text;
            for (const StringRule& string : group->value->strings) {
                if (string.dfa || string.min_length > 0) continue;
                text.strings.push_back({.max_length = string.max_length, .dfa = get_non_object_dfa()});
            }
            wrappers.push_back({std::string(key), &store_.add_node(std::move(text))});
        }
        if (!wrappers.empty()) {
            ObjectRule& with_several_keys = adapted.objects.emplace_back(rule);
            with_several_keys.min_properties = std::max(rule.min_properties, 2U);
            rule.max_properties = std::min(rule.max_properties, 1U);
            rule.properties.append_range(wrappers);
            index_properties(rule, is_tag_name);
        }
        adapted.objects.push_back(std::move(rule));
    }

    static std::shared_ptr<const Dfa> get_non_object_dfa() {
        static const auto dfa = [] {
            WorkBudget budget(10'000);
            return std::make_shared<const Dfa>(compile_regex(R"(^[ \t\r\n]*\{)", budget).compute_complement(budget));
        }();
        return dfa;
    }

    /// Declares in `rule` the names that only other alternatives declare, because the parser infers types by name only.
    void declare_missing_properties(ObjectRule& rule, const ParameterTypes& types) {
        std::vector<Property> added;
        for (const auto& [name, parsed_types] : types.get_declared()) {
            const AdditionalProperties* group = rule.find_declared(name) ? nullptr : rule.find_additional(name);
            if (!group) continue;
            const bool parses_correctly = (get_non_string_types(*group->value) & ~parsed_types) == 0;
            added.push_back({name, parses_correctly ? group->value : &restrict_to_strings(*group->value)});
        }
        rule.properties.append_range(added);
    }

    const SchemaNode& restrict_to_strings(const SchemaNode& node) {
        store_.spend_units(node.strings.size());
        return store_.add_node({.strings = node.strings});
    }

    bool lenient_;
    SchemaNodeStore store_;
    ObjectRule tools_{.min_properties = 1, .max_properties = 1, .min_depth = 1};
};

}  // namespace

std::unique_ptr<const ToolCallGrammar> compile_xml_calls(std::span<const ToolSchema> tools,
                                                         const ToolCallOptions& options) {
    return std::make_unique<XmlCallGrammar>(tools, options);
}

}  // namespace runnel::grammar
