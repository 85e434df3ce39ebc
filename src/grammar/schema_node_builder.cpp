#include "grammar/schema_node_builder.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "grammar/rule_builder.h"
#include "grammar/violations.h"

namespace runnel::grammar {
namespace {

constexpr int max_expansion_depth = 12;  // bounds the recursion of expand_node

/// Each string rule costs the matcher one parse state. More rules than this are merged into one DFA per `max_length`.
constexpr size_t max_separate_strings = 8;

void merge_string_rules(std::vector<StringRule>& rules, WorkBudget& budget) {
    if (rules.size() <= max_separate_strings) return;
    std::map<uint32_t, std::vector<const Dfa*>> by_max_length;
    std::vector<StringRule> merged_rules;
    for (const StringRule& rule : rules) {
        rule.dfa ? by_max_length[rule.max_length].push_back(rule.dfa.get()) : merged_rules.push_back(rule);
    }
    for (const auto& [max_length, operands] : by_max_length) {
        merged_rules.push_back({0, max_length, std::make_shared<const Dfa>(Dfa::from_union(operands, budget))});
    }
    rules = std::move(merged_rules);
}

void add_rules(SchemaNode source, SchemaNode& node) {
    node.accepts_null |= source.accepts_null;
    node.accepts_true |= source.accepts_true;
    node.accepts_false |= source.accepts_false;
    std::ranges::move(source.numbers, std::back_inserter(node.numbers));
    std::ranges::move(source.strings, std::back_inserter(node.strings));
    std::ranges::move(source.arrays, std::back_inserter(node.arrays));
    std::ranges::move(source.objects, std::back_inserter(node.objects));
}

std::vector<const SchemaNode*> list_children(const SchemaNode& node) {
    std::vector<const SchemaNode*> children;
    for (const ArrayRule& rule : node.arrays) {
        children.append_range(rule.prefix);
        children.push_back(rule.items);
    }
    for (const ObjectRule& rule : node.objects) {
        for (const Property& property : rule.properties) children.push_back(property.value);
        for (const AdditionalProperties& group : rule.additional) children.push_back(group.value);
    }
    return children;
}

/// Each object rule is one parse state, and a mask over `max_object_rules` of them nearly exhausts the StepBudget.
bool has_too_many_objects(const SchemaNode* node) {
    constexpr int max_object_rules = 1024;
    return std::ranges::count_if(node->objects, is_satisfiable) > max_object_rules;
}

/// JSON Schema lets any string satisfy `{"properties": ...}`, but the author means an object.
unsigned infer_types(const RuleBuilder::Conjuncts& conjuncts) {
    unsigned implied_types = 0;
    for (const Keywords* member : conjuncts) {
        if (member->has_explicit_type) return types::all;
        implied_types |= member->implied_types;
    }
    return implied_types != 0 ? implied_types : types::all;
}

/// Compiles each conjunction of schemas to one node in disjunctive normal form. Memoizing nodes by their set of schemas
/// makes `allOf` exact and terminates recursion through `$ref`.
class SchemaNodeBuilder final : public SchemaNodeSource {
public:
    /// If `relaxed_builder` is null, this is the relaxed builder: its nodes ignore negations, and so accept a superset.
    SchemaNodeBuilder(SchemaGraph& graph, const SchemaOptions& options, SchemaNodeBuilder* relaxed_builder,
                      WorkBudget& budget)
        : graph_(graph),
          strict_(options.strict),
          relaxed_builder_(relaxed_builder),
          budget_(budget),
          rule_builder_(*this, options.allow_undeclared, budget),
          overlaps_(*this, budget),
          violations_(graph, *this, overlaps_, budget) {}

    std::deque<SchemaNode> build() {
        std::vector<SchemaNode*> reached = {infos_.at(intern_node({graph_.root})).node};
        std::unordered_set<const SchemaNode*> seen = {reached[0]};
        for (size_t i = 0; i < reached.size(); ++i) {
            expand_node(reached[i]);
            for (const SchemaNode* child : list_children(*reached[i])) {
                if (seen.insert(child).second && infos_.contains(child)) reached.push_back(infos_.at(child).node);
            }
        }
        const size_t iteration_cost = 1 + budget_.get_spent_units() / 64;
        for (bool changed = true; changed;) {  // recursive schemas are iterated to a fixed point
            budget_.spend_units(iteration_cost);
            changed = false;
            for (size_t i = reached.size(); i-- > 0;) changed |= update_min_depth(*reached[i]);
        }
        if (graph_.has_conditions && std::ranges::any_of(reached, has_too_many_objects))
            throw_error("the schema is too complex: a value has too many object alternatives");
        return std::move(nodes_);
    }

    const SchemaNode* intern_node(SchemaSet set) override {
        budget_.spend_units(1 + set.size());
        std::ranges::sort(set);
        set.erase(std::unique(set.begin(), set.end()), set.end());
        const auto [entry, is_new] = nodes_by_set_.try_emplace(std::move(set));
        if (is_new) {
            budget_.spend_units(4);
            SchemaNode& node = nodes_.emplace_back();
            entry->second = &node;
            infos_[&node] = {&node, &entry->first};
        }
        return entry->second;
    }

    const SchemaNode* intersect_node(const SchemaNode* node, SchemaId schema) override {
        const auto info = infos_.find(node);
        if (info == infos_.end()) return node;  // the unsatisfiable node
        SchemaSet set = *info->second.set;
        set.push_back(schema);
        return intern_node(std::move(set));
    }

    bool expand_node(const SchemaNode* node) override {
        const auto found = infos_.find(node);
        if (found == infos_.end()) return !relaxed_builder_ || relaxed_builder_->expand_node(node);
        NodeInfo& info = found->second;
        if (info.started || expansion_depth_ == max_expansion_depth) return info.finished;
        info.started = true;
        ++expansion_depth_;
        add_alternatives(*info.set, *info.node);
        --expansion_depth_;
        return info.finished = true;
    }

private:
    struct NodeInfo {
        SchemaNode* node = nullptr;
        const SchemaSet* set = nullptr;
        bool started = false;
        bool finished = false;
    };

    /// A partly expanded alternative, with disjunctions and negations still to resolve.
    struct Branch {
        SchemaSet pending;
        std::set<SchemaId> included;
        std::vector<const std::vector<SchemaId>*> disjunctions;
        std::vector<Negation> negations;
        unsigned types = types::all;
        int choice_count = 0;
    };

    /// Adds one alternative to `node` for each way to satisfy the `anyOf` lists and the negations of `set`.
    void add_alternatives(const SchemaSet& set, SchemaNode& node) {
        std::vector<Branch> branches = {{set}};
        while (!branches.empty()) {
            Branch branch = std::move(branches.back());
            branches.pop_back();
            include_pending(branch);
            if (relaxed_builder_ && branch.disjunctions.empty()) branch.types &= infer_types(list_conjuncts(branch));
            if (branch.types == 0) continue;
            if (branch.disjunctions.empty()) {
                SchemaNode alternative = rule_builder_.build_node(list_conjuncts(branch), branch.types);
                if (!split_on_negation(branch, alternative, branches)) add_rules(std::move(alternative), node);
            } else if (branch.choice_count < 2 || may_be_satisfiable(branch)) {
                const std::vector<SchemaId>& disjunction = *branch.disjunctions.back();
                branch.disjunctions.pop_back();
                ++branch.choice_count;
                add_branches(branch, disjunction, branches);
            }
        }
        merge_constants(node.numbers);
        merge_string_rules(node.strings, budget_);
    }

    void include_pending(Branch& branch) {
        while (!branch.pending.empty() && branch.types != 0) {
            const SchemaId id = branch.pending.back();
            branch.pending.pop_back();
            if (!branch.included.insert(id).second) continue;
            const Keywords& keywords = graph_.schemas[id];
            budget_.spend_units(1 + keywords.all_of.size() + keywords.none_of.size());
            branch.types &= keywords.types;
            branch.pending.append_range(keywords.all_of);
            for (const auto& disjunction : keywords.any_of) branch.disjunctions.push_back(&disjunction);
            if (relaxed_builder_) branch.negations.append_range(keywords.none_of);
        }
    }

    RuleBuilder::Conjuncts list_conjuncts(const Branch& branch) const {
        RuleBuilder::Conjuncts conjuncts;
        for (const SchemaId id : branch.included) conjuncts.push_back(&graph_.schemas[id]);
        return conjuncts;
    }

    /// Prunes a contradictory branch before its remaining disjunctions multiply, as with several `if`s on one property.
    bool may_be_satisfiable(const Branch& branch) {
        if (relaxed_builder_) return relaxed_builder_->may_be_satisfiable(branch);
        return overlaps_.may_be_satisfiable(rule_builder_.build_node(list_conjuncts(branch), branch.types));
    }

    void add_branches(const Branch& base, const std::vector<SchemaId>& disjunction, std::vector<Branch>& branches) {
        for (size_t i = disjunction.size(); i-- > 0;) {
            budget_.spend_units(2 + base.included.size() + base.disjunctions.size() + base.negations.size());
            branches.emplace_back(base).pending.push_back(disjunction[i]);
        }
    }

    /// If `alternative` may overlap a negated schema, pushes the branches that replace it and returns true. A negation
    /// that is already satisfied stays in the branch, because a later choice can widen an object.
    bool split_on_negation(Branch& branch, const SchemaNode& alternative, std::vector<Branch>& branches) {
        for (auto next = branch.negations.begin(); next != branch.negations.end(); ++next) {
            const Negation negation = *next;
            const SchemaNode& negated = *relaxed_builder_->intern_node({negation.schema});
            const unsigned common_types = overlaps_.find_common_types(alternative, negated);
            if (common_types == 0) continue;
            budget_.spend_units(branch.included.size() + branch.negations.size());
            branches.emplace_back(branch).types &= ~common_types;
            branch.types &= common_types;
            branch.negations.erase(next);
            // Authors often write `oneOf` for `anyOf`; enforcing exclusivity would then reject the intended values.
            const bool should_enforce = strict_ || negation.keyword != "oneOf";
            if (const auto violations =
                    should_enforce ? violations_.find_violations(alternative, common_types, negation) : std::nullopt) {
                add_branches(branch, *violations, branches);
            } else {
                ignore_keyword(negation.keyword);
                branches.push_back(std::move(branch));
            }
            return true;
        }
        return false;
    }

    void ignore_keyword(std::string_view keyword) {
        if (strict_ && keyword == "oneOf") throw_error(R"("oneOf" cannot be enforced: a value can match two branches)");
        if (strict_) throw_error(R"("{}" cannot be enforced: the negated schema cannot be expressed)", keyword);
        graph_.ignored_keywords.insert(keyword);
    }

    SchemaGraph& graph_;
    bool strict_;
    SchemaNodeBuilder* relaxed_builder_;
    WorkBudget& budget_;
    RuleBuilder rule_builder_;
    OverlapFinder overlaps_;
    ViolationFinder violations_;
    std::deque<SchemaNode> nodes_;
    std::map<SchemaSet, const SchemaNode*> nodes_by_set_;
    std::unordered_map<const SchemaNode*, NodeInfo> infos_;
    int expansion_depth_ = 0;
};

}  // namespace

std::deque<SchemaNode> build_schema_nodes(SchemaGraph& graph, const SchemaOptions& options, WorkBudget& budget) {
    SchemaNodeBuilder relaxed_builder(graph, {.allow_undeclared = true}, nullptr, budget);
    return SchemaNodeBuilder(graph, options, &relaxed_builder, budget).build();
}

}  // namespace runnel::grammar
