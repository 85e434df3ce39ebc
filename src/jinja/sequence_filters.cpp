#include <algorithm>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

Items collect_items(const Value& value) {
    Items items = to_sequence(value).get_items();
    Budget::charge_steps(items.size());
    return items;
}

/// Jinja2's lazy filters treat any falsy value, including none, as empty.
Items collect_if_truthy(const Value& value) {
    return value.is_truthy() ? collect_items(value) : Items();
}

Value make_generator(Items items) {
    return Value::make_sequence(std::move(items), SequenceType::generator);
}

/// Looks up a `path` such as "function.name" or 0 in `item`. A `path` of none returns `item`.
Value resolve_path(Value item, const Value& path, const Value& default_value = nullptr) {
    if (path.is_none()) return item;
    for (const Value& part : path.is_string() ? split(path.get_text(), ".", -1, Side::left) : Items{path}) {
        const bool is_index = part.is_string() && part.is_truthy() && is_digit(part.get_text().view()[0]);
        item = get_item(item, is_index ? find_filter("int")(part, {{part}}) : part);
        if (item.is_undefined() && !default_value.is_none()) item = default_value;
    }
    return item;
}

Value make_sort_key(const Value& item, const Value& path, const Value& case_sensitive,
                    const Value& default_value = nullptr) {
    const Value key = resolve_path(item, path, default_value);
    return key.is_string() && !case_sensitive.is_truthy() ? to_lower(key.get_text()) : key;
}

/// Returns (key, item) pairs, stably sorted by key.
template <typename GetKey>
Entries sort_by_key(const Value& iterable, bool reverse, const GetKey& get_key) {
    Entries keyed;
    for (const Value& item : collect_items(iterable)) keyed.emplace_back(get_key(item), item);
    std::stable_sort(keyed.begin(), keyed.end(), [reverse](const auto& a, const auto& b) {
        return reverse ? is_less(b.first, a.first) : is_less(a.first, b.first);
    });
    return keyed;
}

Value drop_keys(const Entries& keyed, SequenceType type = SequenceType::list) {
    Items items;
    for (const auto& entry : keyed) items.push_back(entry.second);
    return Value::make_sequence(std::move(items), type);
}

Builtin require_builtin(const Value& name, bool is_test) {
    const Builtin builtin = (is_test ? find_test : find_filter)(name.get_text().view());
    if (builtin == nullptr) throw_unknown_builtin(name, is_test);
    return builtin;
}

Value filter_list(const Value& self) {
    return Value::make_sequence(collect_items(self));
}

template <int Index>
Value get_nth_item(const Value& self) {
    return get_item(self.is_string() ? self : to_sequence(self), Index);
}

Value filter_reverse(const Value& self) {
    if (self.is_string()) return get_slice(self, nullptr, nullptr, -1);
    const Items items = collect_items(self);
    const bool is_lazy = !self.is_sequence() || self.get_sequence_type() != SequenceType::generator;
    return Value::make_sequence({items.rbegin(), items.rend()}, is_lazy ? SequenceType::generator : SequenceType::list);
}

Value filter_items(const Value& self) {
    return make_generator(self.is_undefined() ? Items() : make_dict_view(self, SequenceType::dict_items).get_items());
}

Value filter_join(const Value& self, const Arguments& arguments) {
    const auto [separator, attribute] = arguments.bind({{"d", ""}, {"attribute", nullptr}});
    Items items = collect_items(self);
    for (Value& item : items) item = resolve_path(item, attribute);
    return join(items, to_text(separator));
}

Value filter_map(const Value& self, const Arguments& arguments) {
    Items items = collect_if_truthy(self);
    if (arguments.positional.empty()) {
        const auto [attribute, default_value] = arguments.bind({{"attribute"}, {"default", nullptr}});
        for (Value& item : items) item = resolve_path(item, attribute, default_value);
    } else {
        const Builtin filter = require_builtin(arguments.positional[0], /*is_test=*/false);
        const Arguments forwarded = arguments.drop_positional(1);
        for (Value& item : items) item = filter(item, forwarded);
    }
    return make_generator(std::move(items));
}

/// Implements select, reject, selectattr and rejectattr.
template <bool ExpectedResult, bool ByAttribute>
Value filter_select(const Value& self, const Arguments& arguments) {
    const Items& positional = arguments.positional;
    constexpr size_t test_index = ByAttribute ? 1 : 0;
    if (ByAttribute && positional.empty()) throw_error("the attribute to test is missing");
    const Builtin test =
        positional.size() > test_index ? require_builtin(positional[test_index], /*is_test=*/true) : nullptr;
    const Arguments forwarded = arguments.drop_positional(test_index + 1);
    Items selected;
    for (const Value& item : collect_if_truthy(self)) {
        const Value tested = ByAttribute ? resolve_path(item, positional[0]) : item;
        if ((test ? test(tested, forwarded) : tested).is_truthy() == ExpectedResult) selected.push_back(item);
    }
    return make_generator(std::move(selected));
}

Value filter_sort(const Value& self, const Arguments& arguments) {
    const auto [reverse, case_sensitive, attribute] =
        arguments.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", nullptr}});
    const Items paths = attribute.is_string() ? split(attribute.get_text(), ",", -1, Side::left) : Items{attribute};
    return drop_keys(sort_by_key(self, reverse.is_truthy(), [&](const Value& item) {
        Items keys;
        for (const Value& path : paths) keys.push_back(make_sort_key(item, path, case_sensitive));
        return Value::make_sequence(std::move(keys));
    }));
}

Value filter_dictsort(const Value& self, const Arguments& arguments) {
    const auto [case_sensitive, by, reverse] =
        arguments.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
    if (!is_equal(by, "key") && !is_equal(by, "value")) throw_error("dictsort sorts by 'key' or 'value'");
    const Value position = is_equal(by, "key") ? 0 : 1;
    return drop_keys(sort_by_key(make_dict_view(self, SequenceType::dict_items), reverse.is_truthy(),
                                 [&](const Value& pair) { return make_sort_key(pair, position, case_sensitive); }));
}

Value filter_groupby(const Value& self, const Arguments& arguments) {
    const auto [attribute, default_value, case_sensitive] =
        arguments.bind({{"attribute"}, {"default", nullptr}, {"case_sensitive", false}});
    const Entries keyed = sort_by_key(
        self, false, [&](const Value& item) { return make_sort_key(item, attribute, case_sensitive, default_value); });
    Items groups, members;
    for (size_t i = 0; i < keyed.size(); ++i) {
        members.push_back(keyed[i].second);
        if (i + 1 < keyed.size() && is_equal(keyed[i].first, keyed[i + 1].first)) continue;
        const Value grouper = resolve_path(members[0], attribute, default_value);
        groups.push_back(
            Value::make_sequence({grouper, Value::make_sequence(std::exchange(members, {}))}, SequenceType::group));
    }
    return Value::make_sequence(std::move(groups));
}

Value filter_unique(const Value& self, const Arguments& arguments) {
    const auto [case_sensitive, attribute] = arguments.bind({{"case_sensitive", false}, {"attribute", nullptr}});
    Entries seen;
    for (const Value& item : collect_items(self)) {
        const Value key = make_sort_key(item, attribute, case_sensitive);
        if (find_entry(seen, key) == nullptr) seen.emplace_back(key, item);
    }
    return drop_keys(seen, SequenceType::generator);
}

template <bool IsMax>
Value filter_min_max(const Value& self, const Arguments& arguments) {
    const auto [case_sensitive, attribute] = arguments.bind({{"case_sensitive", false}, {"attribute", nullptr}});
    const Entries keyed =
        sort_by_key(self, IsMax, [&](const Value& item) { return make_sort_key(item, attribute, case_sensitive); });
    return keyed.empty() ? Value() : keyed[0].second;
}

Value filter_sum(const Value& self, const Arguments& arguments) {
    auto [attribute, sum] = arguments.bind({{"attribute", nullptr}, {"start", 0}});
    for (const Value& item : collect_items(self)) sum = add(sum, resolve_path(item, attribute));
    return sum;
}

size_t require_positive_count(const Value& count) {
    if (count.get_integer() < 1) throw_error("expected a count of at least 1, got {}", count.get_integer());
    check_item_count(count.get_integer());
    return count.get_integer();
}

Value filter_batch(const Value& self, const Arguments& arguments) {
    const auto [count, fill] = arguments.bind({{"linecount"}, {"fill_with", nullptr}});
    const size_t batch_size = require_positive_count(count);
    const Items items = collect_items(self);
    Items batches;
    for (size_t begin = 0; begin < items.size(); begin += batch_size) {
        Items batch(items.begin() + begin, items.begin() + std::min(begin + batch_size, items.size()));
        if (!fill.is_none()) batch.resize(batch_size, fill);
        batches.push_back(Value::make_sequence(std::move(batch)));
    }
    return make_generator(std::move(batches));
}

Value filter_slice(const Value& self, const Arguments& arguments) {
    const auto [count, fill] = arguments.bind({{"slices"}, {"fill_with", nullptr}});
    const size_t slice_count = require_positive_count(count);
    const Items items = collect_items(self);
    const size_t remainder = items.size() % slice_count;
    Items slices;
    for (size_t i = 0, begin = 0; i < slice_count; ++i) {
        const size_t end = begin + items.size() / slice_count + (i < remainder ? 1 : 0);
        Items slice(items.begin() + begin, items.begin() + end);
        if (!fill.is_none() && i >= remainder) slice.push_back(fill);
        slices.push_back(Value::make_sequence(std::move(slice)));
        begin = end;
    }
    return make_generator(std::move(slices));
}

}  // namespace

Builtin find_sequence_filter(std::string_view name) {
    static constexpr NamedFunction<Builtin> filters[] = {
        {"batch", filter_batch},
        {"count", call_without_arguments<get_length>},
        {"dictsort", filter_dictsort},
        {"first", call_without_arguments<get_nth_item<0>>},
        {"groupby", filter_groupby},
        {"items", call_without_arguments<filter_items>},
        {"join", filter_join},
        {"last", call_without_arguments<get_nth_item<-1>>},
        {"length", call_without_arguments<get_length>},
        {"list", call_without_arguments<filter_list>},
        {"map", filter_map},
        {"max", filter_min_max<true>},
        {"min", filter_min_max<false>},
        {"reject", filter_select<false, false>},
        {"rejectattr", filter_select<false, true>},
        {"reverse", call_without_arguments<filter_reverse>},
        {"select", filter_select<true, false>},
        {"selectattr", filter_select<true, true>},
        {"slice", filter_slice},
        {"sort", filter_sort},
        {"sum", filter_sum},
        {"unique", filter_unique},
    };
    return find_function(filters, name);
}

}  // namespace runnel::jinja
