#include "jinja/parser.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/expression_parser.h"

namespace runnel::jinja {
namespace {

class StatementParser {
public:
    StatementParser(std::string_view source, int& line) : parser_(tokenize(source, line), line) {}

    /// Parses statements up to a tag in `end_tags`, whose name is not consumed, or to the end if `end_tags` is empty.
    Block parse_statements(std::initializer_list<std::string_view> end_tags) {
        const DepthGuard guard(parser_.get_depth(), max_nesting_depth);
        Block block;
        while (parser_.peek().kind != Token::Kind::end) {
            if (parser_.accept("{%")) {
                if (std::ranges::any_of(end_tags, [this](auto tag) { return parser_.is_at(tag); })) return block;
                block.push_back(parse_tag());
                parser_.expect("%}");
            } else if (parser_.accept("{{")) {
                block.emplace_back().expressions.push_back(parser_.parse_tuple());
                parser_.expect("}}");
            } else {
                block.emplace_back().expressions.push_back(
                    parser_.make_node(Expression::Kind::literal, {}, parser_.advance().value));
            }
        }
        if (end_tags.size() > 0) parser_.throw_unexpected_token(std::format("'{}'", *(end_tags.end() - 1)));
        return block;
    }

private:
    Statement parse_tag() {
        if (parser_.accept("if")) return parse_if();
        if (parser_.accept("for")) return parse_for();
        if (parser_.accept("set")) return parse_set();
        if (parser_.accept("with")) return parse_with();
        if (parser_.accept("macro")) return parse_macro();
        if (parser_.accept("call")) return parse_call_block();
        if (parser_.accept("filter")) return parse_capture(parser_.parse_filter(make_body_variable()), "endfilter");
        if (parser_.accept("generation")) return parse_generation();
        const bool is_break = parser_.is_at("break");
        const Text name = parser_.expect_name();
        if (!is_break && name.view() != "continue")
            throw_error("the tag '{}' is unexpected here or not supported", utf8::truncate(name.view(), 80));
        if (!is_in_loop_) throw_error("'{}' is outside a loop", name.view());
        return {.kind = is_break ? Statement::Kind::break_loop : Statement::Kind::continue_loop};
    }

    /// Consumes the end of the current tag and parses the statements that follow.
    Block parse_body(std::initializer_list<std::string_view> end_tags) {
        parser_.accept(":");
        parser_.expect("%}");
        return parse_statements(end_tags);
    }

    Block parse_closed_body(std::string_view end_tag) {
        Block block = parse_body({end_tag});
        parser_.advance();
        return block;
    }

    /// Parses a body that runs as a function, so `break` and `continue` cannot reach an enclosing loop.
    Block parse_function_body(std::string_view end_tag) {
        const bool was_in_loop = std::exchange(is_in_loop_, false);
        Block block = parse_closed_body(end_tag);
        is_in_loop_ = was_in_loop;
        return block;
    }

    Statement parse_if() {
        Statement statement{.kind = Statement::Kind::branch};
        do {
            statement.expressions.push_back(parser_.parse_tuple(false));
            statement.blocks.push_back(parse_body({"elif", "else", "endif"}));
        } while (parser_.accept("elif"));
        if (parser_.accept("else")) statement.blocks.push_back(parse_body({"endif"}));
        parser_.expect("endif");
        return statement;
    }

    Statement parse_for() {
        Statement statement{.kind = Statement::Kind::loop};
        statement.expressions.push_back(parser_.parse_target(false));
        parser_.expect("in");
        statement.expressions.push_back(parser_.parse_tuple(false));
        if (parser_.accept("if")) statement.expressions.push_back(parser_.parse_expression());
        statement.is_recursive = parser_.accept("recursive");
        const bool was_in_loop = std::exchange(is_in_loop_, true);
        statement.blocks.push_back(parse_body({"else", "endfor"}));
        is_in_loop_ = was_in_loop;
        statement.blocks.push_back(parser_.accept("else") ? parse_body({"endfor"}) : Block());
        parser_.expect("endfor");
        return statement;
    }

    Statement parse_set() {
        Expression target = parser_.parse_target(true);
        const bool is_assignment = parser_.accept("=");
        Statement statement = is_assignment ? Statement{.kind = Statement::Kind::assignment}
                                            : parse_capture(make_body_variable(), "endset");
        statement.expressions.push_back(std::move(target));
        if (is_assignment) statement.expressions.push_back(parser_.parse_tuple());
        return statement;
    }

    Expression make_body_variable() const {
        return parser_.make_node(Expression::Kind::variable, {}, captured_body_name);
    }

    Statement parse_capture(Expression filters, std::string_view end_tag) {
        while (parser_.accept("|")) filters = parser_.parse_filter(std::move(filters));
        Statement statement{.kind = Statement::Kind::capture};
        statement.expressions.push_back(std::move(filters));
        statement.blocks.push_back(parse_closed_body(end_tag));
        return statement;
    }

    Statement parse_with() {
        Statement statement{.kind = Statement::Kind::with};
        while (!parser_.is_at("%}")) {
            if (!statement.expressions.empty()) parser_.expect(",");
            statement.expressions.push_back(parser_.parse_target(false));
            parser_.expect("=");
            statement.expressions.push_back(parser_.parse_expression());
        }
        statement.blocks.push_back(parse_closed_body("endwith"));
        return statement;
    }

    /// `{% generation %}` marks the assistant's tokens for training. In rendering it only opens a scope.
    Statement parse_generation() {
        Statement statement{.kind = Statement::Kind::with};
        statement.blocks.push_back(parse_function_body("endgeneration"));
        return statement;
    }

    Statement parse_macro() {
        Statement statement{.kind = Statement::Kind::macro};
        statement.expressions.push_back(parser_.make_node(Expression::Kind::variable, {}, parser_.expect_name()));
        parse_parameters(statement);
        parse_macro_body(statement, "endmacro");
        return statement;
    }

    Statement parse_call_block() {
        Statement statement{.kind = Statement::Kind::call_block};
        statement.expressions.emplace_back();
        if (parser_.is_at("(")) parse_parameters(statement);
        statement.expressions[0] = parser_.parse_expression();
        if (statement.expressions[0].kind != Expression::Kind::call) throw_error("'call' must be followed by a call");
        parse_macro_body(statement, "endcall");
        return statement;
    }

    void parse_parameters(Statement& statement) {
        parser_.expect("(");
        parser_.parse_list(")", [&] {
            const Text name = parser_.expect_name();
            statement.expressions.push_back(
                parser_.accept("=")
                    ? parser_.make_node(Expression::Kind::keyword_argument, {parser_.parse_expression()}, name)
                    : parser_.make_node(Expression::Kind::variable, {}, name));
        });
    }

    void parse_macro_body(Statement& statement, std::string_view end_tag) {
        const size_t first = parser_.get_variables().size();
        statement.blocks.push_back(parse_function_body(end_tag));
        for (size_t i = first; i < parser_.get_variables().size(); ++i) {
            statement.accepts_varargs |= parser_.get_variables()[i].view() == "varargs";
            statement.accepts_kwargs |= parser_.get_variables()[i].view() == "kwargs";
        }
    }

    ExpressionParser parser_;
    bool is_in_loop_ = false;
};

/// Throws Error for an unknown filter or test, except inside a conditional that may skip it. Jinja2 does the same.
void check_builtins(const Expression& expression, int& line) {
    if (expression.kind == Expression::Kind::conditional) return;
    const bool is_test = expression.kind == Expression::Kind::test;
    const bool needs_builtin = is_test || expression.kind == Expression::Kind::filter;
    line = expression.line;
    if (needs_builtin && expression.builtin == nullptr) throw_unknown_builtin(expression.value, is_test);
    for (const Expression& operand : expression.operands) check_builtins(operand, line);
}

void check_builtins(const Block& block, int& line) {
    for (const Statement& statement : block) {
        if (statement.kind == Statement::Kind::branch) continue;
        for (const Expression& expression : statement.expressions) check_builtins(expression, line);
        for (const Block& inner : statement.blocks) check_builtins(inner, line);
    }
}

}  // namespace

Block parse_template(std::string_view source, int& line) {
    Block block = StatementParser(source, line).parse_statements({});
    check_builtins(block, line);
    return block;
}

}  // namespace runnel::jinja
