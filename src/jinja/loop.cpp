#include "jinja/loop.h"

#include "base/error.h"
#include "jinja/builtins.h"
#include "jinja/printing.h"

namespace runnel::jinja {

Loop::Loop(Value items, int recursion_depth, const std::shared_ptr<const Callbacks>& callbacks)
    : items_(std::move(items)),
      reservation_(sizeof(Loop) + items_.get_items().size() * sizeof(void*)),
      recursion_depth_(recursion_depth),
      callbacks_(callbacks) {}

const Value* Loop::find_item(size_t index) {
    const Items& items = items_.get_items();
    while (index >= selected_.size() && tested_count_ < items.size()) {
        Budget::charge_steps(1);
        const Value& item = items[tested_count_++];
        const auto callbacks = callbacks_.lock();
        if (!callbacks || !callbacks->condition || callbacks->condition(item)) selected_.push_back(&item);
    }
    return index < selected_.size() ? selected_[index] : nullptr;
}

const Value* Loop::advance() {
    const Value* item = find_item(visited_count_);
    if (item) ++visited_count_;
    return item;
}

Value Loop::get_attribute(const Value& self, const Text& name) {
    const std::string_view key = name.view();
    const auto count_items = [this] {
        find_item(items_.get_items().size());
        return selected_.size();
    };
    if (key == "index0") return visited_count_ - 1;
    if (key == "index") return visited_count_;
    if (key == "first") return visited_count_ == 1;
    if (key == "last") return find_item(visited_count_) == nullptr;
    if (key == "length") return count_items();
    if (key == "revindex") return count_items() - visited_count_ + 1;
    if (key == "revindex0") return count_items() - visited_count_;
    if (key == "depth") return recursion_depth_ + 1;
    if (key == "depth0") return recursion_depth_;
    if (key == "previtem" && visited_count_ > 1) return *selected_[visited_count_ - 2];
    if (key == "nextitem" && find_item(visited_count_)) return *selected_[visited_count_];
    if (key == "cycle") return bind_function(method_cycle, self);
    if (key == "changed") return bind_function(method_changed, self);
    return Value::make_undefined(name);
}

Value Loop::call(const Arguments& arguments) {
    const auto callbacks = callbacks_.lock();
    if (!callbacks || !callbacks->recurse) throw_error("only a running loop marked 'recursive' can be called");
    return callbacks->recurse(arguments.bind_single());
}

Value Loop::method_cycle(const Value& self, const Arguments& arguments) {
    if (arguments.positional.empty()) throw_error("loop.cycle needs at least one item");
    const size_t index = static_cast<Loop&>(self.get_object()).visited_count_ - 1;
    return arguments.positional[index % arguments.positional.size()];
}

Value Loop::method_changed(const Value& self, const Arguments& arguments) {
    const Text current = to_repr(Value::make_sequence(arguments.positional));
    const std::optional<Text> previous = std::exchange(static_cast<Loop&>(self.get_object()).previous_repr_, current);
    return !previous || previous->view() != current.view();
}

}  // namespace runnel::jinja
