#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "jinja/budget.h"
#include "jinja/value.h"

namespace runnel::jinja {

/// The state of a `for` statement and its `loop` variable. The condition is evaluated lazily, as in Jinja2, because it
/// may read a namespace that the body modifies.
class Loop : public Object {
public:
    /// Callbacks into the interpreter, valid only while the `for` statement runs. Either may be empty.
    struct Callbacks {
        std::function<bool(const Value&)> condition;
        std::function<Text(const Value&)> recurse;
    };

    /// `recursion_depth` is the number of enclosing recursive `loop()` calls.
    Loop(Value items, int recursion_depth, const std::shared_ptr<const Callbacks>& callbacks);

    /// Advances to the next item and returns it, or null at the end.
    const Value* advance();

    std::string_view get_type_name() const override { return "loop"; }
    int get_depth() const override { return items_.get_depth(); }
    bool is_callable() const override { return true; }
    Value get_attribute(const Value& self, const Text& name) override;
    Value call(const Arguments& arguments) override;

private:
    static Value method_cycle(const Value& self, const Arguments& arguments);
    static Value method_changed(const Value& self, const Arguments& arguments);

    /// Returns the item at `index` among the items that satisfy the condition, or null.
    const Value* find_item(size_t index);

    Value items_;
    Reservation reservation_;
    int recursion_depth_;
    std::weak_ptr<const Callbacks> callbacks_;  ///< weak, because a template can retain `loop` after the loop ends
    std::vector<const Value*> selected_;
    size_t tested_count_ = 0;
    size_t visited_count_ = 0;
    std::optional<Text> previous_repr_;  ///< for `loop.changed`; storing the Value could form a cycle
};

}  // namespace runnel::jinja
