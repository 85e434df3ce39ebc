#include "grammar/grammar.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "grammar/schema_document.h"
#include "grammar/schema_node_store.h"
#include "grammar/tool_names.h"

namespace runnel::grammar {
namespace {

constexpr size_t max_tool_name_units = 8'000'000;

class JsonGrammar final : public Grammar {
public:
    explicit JsonGrammar(const SchemaDocument& document)
        : root_(store_.add_schema(*document.schema, RootKind::Value, {.strict = document.strict})) {
        if (!is_satisfiable(root_)) throw_error("no value satisfies it: {}", explain_unsatisfiable(root_));
    }

    Matcher make_matcher() const override {
        Matcher matcher;
        matcher.add_value(root_, {});
        return matcher;
    }

    size_t get_cost() const override { return store_.get_cost(); }
    IgnoredKeywords get_ignored_keywords() const override { return store_.get_ignored_keywords(); }

private:
    SchemaNodeStore store_;
    const SchemaNode& root_;
};

class PythonicCallGrammar final : public ToolCallGrammar {
public:
    PythonicCallGrammar(std::span<const ToolSchema> tools, const ToolCallOptions& options) : lenient_(options.lenient) {
        const uint32_t max_calls = options.single_call ? 1 : no_limit;
        tools_ = {.min_properties = 1, .max_properties = max_calls, .min_depth = 1};
        const std::vector<std::string> aliased_names =
            options.allows_undeclared_tools ? find_unique_folded_names(tools) : std::vector<std::string>();
        WorkBudget budget(max_tool_name_units);
        std::vector<const Dfa*> declared_names;
        SchemaNode json_call;
        const auto add_json_call = [&](Dfa name_dfa, const SchemaNode& arguments) {
            const auto dfa = std::make_shared<const Dfa>(std::move(name_dfa));
            const SchemaNode& name = store_.add_node({.strings = {{.dfa = dfa}}});
            ObjectRule call{{{"name", &name, true}, {"arguments", &arguments, true}}};
            index_properties(call);
            json_call.objects.push_back(std::move(call));
            return dfa.get();
        };
        std::set<std::string_view> names;
        for (const ToolSchema& tool : tools) {
            if (!names.insert(tool.name).second) continue;
            const SchemaNode& arguments = store_.add_arguments(tool, lenient_);
            const auto is_callable = [](const auto& rule) {
                return rule.can_be_arguments && rule.min_depth < max_nesting;
            };
            if (is_valid_unquoted_name(tool.name)) {
                const bool has_callable_rule = std::ranges::any_of(arguments.objects, is_callable);
                tools_.properties.push_back({tool.name, has_callable_rule ? &arguments : &store_.add_node({})});
                has_python_calls_ |= has_callable_rule;
            }
            const bool has_aliases = std::ranges::binary_search(aliased_names, fold_tool_name(tool.name));
            Dfa name_dfa = has_aliases ? build_alias_dfa(tool.name, budget) : Dfa::from_strings({tool.name}, budget);
            declared_names.push_back(add_json_call(std::move(name_dfa), arguments));
        }
        index_properties(tools_);
        if (options.allows_undeclared_tools) {
            const SchemaNode& arguments = store_.add_undeclared_tools(tools_, tools);
            const Dfa empty_name = Dfa::from_strings({""}, budget);
            declared_names.push_back(&empty_name);
            add_json_call(Dfa::from_union(declared_names, budget).compute_complement(budget), arguments);
            has_python_calls_ = true;
        }
        names_cost_ = budget.get_spent_units();

        const ArrayRule list{.items = &store_.add_node(json_call), .min_items = 1, .max_items = max_calls};
        json_call.arrays.push_back(list);
        json_calls_ = &store_.add_node(std::move(json_call));
    }

    Matcher make_matcher() const override {
        Matcher matcher;
        if (has_python_calls_) matcher.add_pythonic_calls(tools_, {.python = true, .lenient = lenient_});
        matcher.add_value(*json_calls_, {.lenient = lenient_});
        return matcher;
    }

    Matcher make_undelimited_matcher() const override {
        Matcher matcher;
        const SyntaxOptions syntax{.python = true, .lenient = lenient_, .undelimited = true};
        if (has_python_calls_) matcher.add_pythonic_calls(tools_, syntax);
        return matcher;
    }

    size_t get_cost() const override { return store_.get_cost() + names_cost_; }
    IgnoredKeywords get_ignored_keywords() const override { return store_.get_ignored_keywords(); }

private:
    bool lenient_;
    bool has_python_calls_ = false;
    size_t names_cost_ = 0;
    SchemaNodeStore store_;
    ObjectRule tools_;  ///< the tools whose names are valid in a Pythonic call; JSON calls accept every tool
    const SchemaNode* json_calls_ = nullptr;
};

}  // namespace

std::unique_ptr<const Grammar> compile_json(const Json& schema, bool strict, std::string_view field_name) try {
    return std::make_unique<JsonGrammar>(unwrap_schema(schema, strict));
} catch (const Error& error) {
    throw_error("{}: {}", field_name, error.what());
}

std::unique_ptr<const ToolCallGrammar> compile_pythonic_calls(std::span<const ToolSchema> tools,
                                                              const ToolCallOptions& options) {
    return std::make_unique<PythonicCallGrammar>(tools, options);
}

}  // namespace runnel::grammar
