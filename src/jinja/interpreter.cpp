#include "jinja/interpreter.h"

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/globals.h"
#include "jinja/loop.h"
#include "jinja/printing.h"

namespace runnel::jinja {
namespace {

/// Limits nested block and expression evaluations (a macro call uses several), so that they fit in 2 MiB of stack.
constexpr int max_frames = 1000;

/// The variables of a template, macro call, block or loop iteration. Scopes are stack-allocated.
class Scope {
public:
    explicit Scope(const Scope* parent, Entries variables = {}) : parent_(parent), variables_(std::move(variables)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    void set(const Value& name, Value value) { set_entry(variables_, name, std::move(value)); }

    const Value* find(const Text& name) const {
        for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
            Budget::charge_scan(scope->variables_.size() * (8 + name.size()));
            for (const auto& [key, value] : scope->variables_) {
                if (key.get_text().view() == name.view()) return &value;
            }
        }
        return nullptr;
    }

    /// Returns a weak pointer that expires when this scope is destroyed.
    std::weak_ptr<const Scope*> get_handle() {
        if (!handle_) handle_ = std::make_shared<const Scope*>(this);
        return handle_;
    }

private:
    const Scope* parent_;
    Entries variables_;
    std::shared_ptr<const Scope*> handle_;
};

class Interpreter {
public:
    enum class ControlFlow : char { normal, break_loop, continue_loop };

    Interpreter(std::time_t now, int& line) : globals_(now), line_(line) {}

    ControlFlow execute(const Block& block, Scope& scope, Text& out) {
        const DepthGuard guard(frame_count_, max_frames);
        for (const Statement& statement : block) {
            Budget::charge_steps(1);
            if (const ControlFlow flow = execute(statement, scope, out); flow != ControlFlow::normal) return flow;
        }
        return ControlFlow::normal;
    }

private:
    using Kind = Expression::Kind;

    class Macro : public Object {
    public:
        Macro(Interpreter& interpreter, const Statement& definition, Scope& scope)
            : interpreter_(interpreter), definition_(definition), scope_(scope.get_handle()) {}

        std::string_view get_type_name() const override { return "macro"; }
        bool is_callable() const override { return true; }

        Value call(const Arguments& arguments) override {
            const auto scope = scope_.lock();
            if (!scope) throw_error("calling a macro after the end of the block that defined it is not supported");
            return interpreter_.execute_macro(definition_, **scope, arguments);
        }

    private:
        Reservation reservation_{sizeof(Macro)};
        Interpreter& interpreter_;
        const Statement& definition_;
        std::weak_ptr<const Scope*> scope_;
    };

    ControlFlow execute(const Statement& statement, Scope& scope, Text& out) {
        const std::vector<Expression>& expressions = statement.expressions;
        switch (statement.kind) {
            case Statement::Kind::output:
                out.append(to_text(evaluate(expressions[0], scope)));
                break;
            case Statement::Kind::branch:
                for (size_t i = 0; i < statement.blocks.size(); ++i) {
                    if (i < expressions.size() && !evaluate(expressions[i], scope).is_truthy()) continue;
                    return execute(statement.blocks[i], scope, out);
                }
                break;
            case Statement::Kind::loop:
                return execute_loop(statement, evaluate(expressions[1], scope), 0, scope, out);
            case Statement::Kind::assignment:
                assign_target(expressions[0], evaluate(expressions[1], scope), scope);
                break;
            case Statement::Kind::capture:
                return execute_capture(statement, scope, out);
            case Statement::Kind::with:
                return execute_with(statement, scope, out);
            case Statement::Kind::macro:
                scope.set(expressions[0].value, make_macro(statement, scope));
                break;
            case Statement::Kind::call_block:
                out.append(to_text(evaluate_call(expressions[0], scope, {{"caller", make_macro(statement, scope)}})));
                break;
            case Statement::Kind::break_loop:
                return ControlFlow::break_loop;
            case Statement::Kind::continue_loop:
                return ControlFlow::continue_loop;
        }
        return ControlFlow::normal;
    }

    ControlFlow execute_loop(const Statement& statement, const Value& items, int recursion_depth, const Scope& scope,
                             Text& out) {
        const Expression& target = statement.expressions[0];
        const auto callbacks = std::make_shared<Loop::Callbacks>();
        if (statement.expressions.size() > 2) {
            callbacks->condition = [&](const Value& item) {
                Scope inner(&scope);
                assign_target(target, item, inner);
                return evaluate(statement.expressions[2], inner).is_truthy();
            };
        }
        if (statement.is_recursive) {
            callbacks->recurse = [&](const Value& nested) {
                Text text;
                execute_loop(statement, nested, recursion_depth + 1, scope, text);
                return text;
            };
        }
        const auto loop = std::make_shared<Loop>(to_sequence(items), recursion_depth, callbacks);
        const Entries variables = {{loop_name_, Value::make_object(loop)}};
        bool skips_else = false;  // Jinja2 runs `else` unless an iteration reached the end of the body
        while (const Value* item = loop->advance()) {
            Scope inner(&scope, variables);
            assign_target(target, *item, inner);
            const ControlFlow flow = execute(statement.blocks[0], inner, out);
            if (flow == ControlFlow::break_loop) break;
            skips_else |= flow == ControlFlow::normal;
        }
        Scope inner(&scope);
        return skips_else ? ControlFlow::normal : execute(statement.blocks[1], inner, out);
    }

    ControlFlow execute_capture(const Statement& statement, Scope& scope, Text& out) {
        Scope inner(&scope);
        Text body;
        if (const auto flow = execute(statement.blocks[0], inner, body); flow != ControlFlow::normal) return flow;
        inner.set(captured_body_name, body);
        const Value result = evaluate(statement.expressions[0], inner);
        if (statement.expressions.size() > 1) {
            assign_target(statement.expressions[1], result, scope);
        } else {
            out.append(to_text(result));
        }
        return ControlFlow::normal;
    }

    ControlFlow execute_with(const Statement& statement, const Scope& scope, Text& out) {
        Scope inner(&scope);
        for (size_t i = 0; i < statement.expressions.size(); i += 2) {
            assign_target(statement.expressions[i], evaluate(statement.expressions[i + 1], scope), inner);
        }
        return execute(statement.blocks[0], inner, out);
    }

    Value make_macro(const Statement& definition, Scope& scope) {
        return Value::make_object(std::make_shared<Macro>(*this, definition, scope));
    }

    Text execute_macro(const Statement& macro, const Scope& outer, const Arguments& arguments) {
        const auto parameters = std::span(macro.expressions).subspan(1);
        Scope scope(&outer);
        Arguments extra = arguments.drop_positional(parameters.size());
        for (size_t i = 0; i < parameters.size(); ++i) {
            const Expression& parameter = parameters[i];
            std::optional<Value> value =
                i < arguments.positional.size() ? arguments.positional[i] : extract_keyword(extra, parameter.value);
            if (!value && !parameter.operands.empty()) value = evaluate(parameter.operands[0], scope);
            scope.set(parameter.value, value ? *value : Value::make_undefined(parameter.value.get_text()));
        }
        if (const auto caller = extract_keyword(extra, caller_name_)) scope.set(caller_name_, *caller);
        if (macro.accepts_varargs) {
            scope.set("varargs", Value::make_sequence(std::exchange(extra.positional, {}), SequenceType::tuple));
        }
        if (macro.accepts_kwargs) scope.set("kwargs", Value::make_mapping(std::exchange(extra.keywords, {})));
        if (!extra.positional.empty()) throw_error("the macro takes at most {} arguments", parameters.size());
        extra.expect_none();
        Text out;
        execute(macro.blocks[0], scope, out);
        return out;
    }

    static std::optional<Value> extract_keyword(Arguments& arguments, const Value& name) {
        for (auto entry = arguments.keywords.begin(); entry != arguments.keywords.end(); ++entry) {
            if (!is_equal(entry->first, name)) continue;
            Value value = std::move(entry->second);
            Budget::charge_steps(arguments.keywords.size());
            arguments.keywords.erase(entry);
            return value;
        }
        return std::nullopt;
    }

    void assign_target(const Expression& target, const Value& value, Scope& scope) {
        if (target.kind == Kind::variable) {
            scope.set(target.value, value);
        } else if (target.kind == Kind::attribute) {
            const Value owner = evaluate(target.operands[0], scope);
            auto* target_namespace = owner.is_object() ? dynamic_cast<Namespace*>(&owner.get_object()) : nullptr;
            if (target_namespace == nullptr) owner.throw_type_error("a namespace to assign to");
            target_namespace->set(target.value, value);
        } else {
            const Value unpacked = to_sequence(value);
            const Items& items = unpacked.get_items();
            const size_t count = target.operands.size();
            if (items.size() != count) throw_error("expected {} values to unpack, got {}", count, items.size());
            for (size_t i = 0; i < count; ++i) assign_target(target.operands[i], items[i], scope);
        }
    }

    Value evaluate(const Expression& expression, const Scope& scope) {
        line_ = expression.line;
        Budget::charge_steps(1);
        const DepthGuard guard(frame_count_, max_frames);
        const auto evaluate_operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
        switch (expression.kind) {
            case Kind::literal:
                return expression.value;
            case Kind::variable: {
                const Value* value = scope.find(expression.value.get_text());
                return value ? *value : globals_.find(expression.value.get_text());
            }
            case Kind::attribute:
                return get_attribute(evaluate_operand(0), expression.value.get_text());
            case Kind::item: {
                const Value subject = evaluate_operand(0);
                return get_item(subject, evaluate_operand(1));
            }
            case Kind::call:
                return evaluate_call(expression, scope, {});
            case Kind::filter:
            case Kind::test: {
                if (!expression.builtin) throw_unknown_builtin(expression.value, expression.kind == Kind::test);
                const Value subject = evaluate_operand(0);
                return expression.builtin(subject, evaluate_arguments(expression, scope, {}));
            }
            case Kind::negation:
                return negate(evaluate_operand(0));
            case Kind::logical_not:
                return !evaluate_operand(0).is_truthy();
            case Kind::logical_and:
            case Kind::logical_or: {
                const Value left = evaluate_operand(0);
                return left.is_truthy() == (expression.kind == Kind::logical_or) ? left : evaluate_operand(1);
            }
            case Kind::arithmetic:
            case Kind::comparison:
                return evaluate_chain(expression, scope);
            case Kind::conditional:
                return evaluate_operand(evaluate_operand(1).is_truthy() ? 0 : 2);
            default:
                return evaluate_compound(expression, scope);
        }
    }

    Value evaluate_chain(const Expression& expression, const Scope& scope) {
        const bool is_comparison = expression.kind == Kind::comparison;
        Value left = evaluate(expression.operands[0], scope);
        for (size_t i = 0; i < expression.operators.size(); ++i) {
            Value right = evaluate(expression.operands[i + 1], scope);
            Value result = expression.operators[i](left, right);
            if (is_comparison && !result.is_truthy()) return false;
            left = std::move(is_comparison ? right : result);
        }
        return is_comparison ? true : left;
    }

    /// Evaluates a slice, list, tuple or mapping, which needs the values of all its operands.
    Value evaluate_compound(const Expression& expression, const Scope& scope) {
        Items values;
        values.reserve(expression.operands.size());
        const Reservation reservation(values.capacity() * sizeof(Value));
        for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
        if (expression.kind == Kind::slice) return get_slice(values[0], values[1], values[2], values[3]);
        if (expression.kind == Kind::list) return Value::make_sequence(std::move(values));
        if (expression.kind == Kind::tuple) return Value::make_sequence(std::move(values), SequenceType::tuple);
        Entries entries;
        for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
        return Value::make_mapping(std::move(entries));
    }

    Value evaluate_call(const Expression& expression, const Scope& scope, Entries keywords) {
        const Expression& callee = expression.operands[0];
        const Value function = evaluate(callee, scope);
        if (function.is_undefined() && callee.kind == Kind::attribute) {
            throw_error("the method '{}' does not exist, or would change a list or mapping",
                        utf8::truncate(callee.value.get_text().view(), 80));
        }
        return function.get_object().call(evaluate_arguments(expression, scope, std::move(keywords)));
    }

    /// Evaluates the operands after the first as call arguments, and merges their keywords into `keywords`.
    Arguments evaluate_arguments(const Expression& expression, const Scope& scope, Entries keywords) {
        Arguments arguments{{}, std::move(keywords)};
        for (const Expression& argument : std::span(expression.operands).subspan(1)) {
            if (argument.kind == Kind::keyword_argument) {
                set_entry(arguments.keywords, argument.value, evaluate(argument.operands[0], scope));
            } else if (argument.kind == Kind::star_argument) {
                const Value unpacked = to_sequence(evaluate(argument.operands[0], scope));
                Budget::charge_steps(unpacked.get_items().size());
                arguments.positional.append_range(unpacked.get_items());
            } else if (argument.kind == Kind::double_star_argument) {
                const Value kwargs = evaluate(argument.operands[0], scope);
                for (const auto& [key, value] : kwargs.get_entries())
                    set_entry(arguments.keywords, key.get_text(), value);
            } else {
                arguments.positional.push_back(evaluate(argument, scope));
            }
            const size_t count = arguments.positional.size() + arguments.keywords.size();
            if (count > max_arguments) throw_error("a call may have at most {} arguments", max_arguments);
        }
        line_ = expression.line;
        return arguments;
    }

    Globals globals_;
    int& line_;
    int frame_count_ = 0;
    const Value loop_name_ = "loop";
    const Value caller_name_ = "caller";
};

}  // namespace

Text interpret(const Block& program, const Entries& variables, std::time_t now, int& line) {
    Interpreter interpreter(now, line);
    const Scope input_scope(nullptr, variables);
    Scope scope(&input_scope);
    Text out;
    interpreter.execute(program, scope, out);
    return out;
}

}  // namespace runnel::jinja
