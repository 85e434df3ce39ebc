#include "jinja/expression_parser.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/printing.h"

namespace runnel::jinja {
namespace {

/// Moves `expressions` into a vector; an initializer list would copy them.
template <typename... Expressions>
std::vector<Expression> make_operands(Expressions... expressions) {
    std::vector<Expression> operands;
    (operands.push_back(std::move(expressions)), ...);
    return operands;
}

}  // namespace

const Token& ExpressionParser::peek(size_t lookahead) const {
    return tokens_[std::min(position_ + lookahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::advance() {
    const Token& token = peek();
    line_ = token.line;
    ++position_;
    return token;
}

bool ExpressionParser::is_at(std::string_view text, size_t lookahead) const {
    const Token& token = peek(lookahead);
    return token.kind != Token::Kind::literal && token.kind != Token::Kind::data &&
           token.value.get_text().view() == text;
}

bool ExpressionParser::accept(std::string_view text) {
    if (!is_at(text)) return false;
    advance();
    return true;
}

void ExpressionParser::expect(std::string_view text) {
    if (!accept(text)) throw_unexpected_token(std::format("'{}'", text));
}

Text ExpressionParser::expect_name() {
    if (peek().kind != Token::Kind::name) throw_unexpected_token("a name");
    return advance().value.get_text();
}

void ExpressionParser::throw_unexpected_token(std::string_view expected) const {
    line_ = peek().line;
    if (peek().kind == Token::Kind::end) throw_error("expected {} before the end of the template", expected);
    throw_error("expected {}, got {}", expected, utf8::truncate(to_repr(peek().value).view(), 80));
}

Expression ExpressionParser::make_node(Kind kind, std::vector<Expression> operands, Value value) const {
    int depth = 1;
    for (const Expression& operand : operands) depth = std::max(depth, operand.depth + 1);
    check_depth(depth);
    return {.kind = kind, .line = line_, .depth = depth, .value = std::move(value), .operands = std::move(operands)};
}

Expression ExpressionParser::make_unary(Kind kind, Expression operand, Value value) const {
    return make_node(kind, make_operands(std::move(operand)), std::move(value));
}

Expression ExpressionParser::parse_expression() {
    const DepthGuard guard(depth_, max_nesting_depth);
    Expression node = parse_logical();
    while (accept("if")) {
        Expression condition = parse_logical();
        Expression fallback = accept("else") ? parse_expression() : make_node(Kind::literal);
        node = make_node(Kind::conditional, make_operands(std::move(node), std::move(condition), std::move(fallback)));
    }
    return node;
}

Expression ExpressionParser::parse_tuple(bool allows_conditional) {
    std::vector<Expression> items;
    do {
        if (!items.empty() && (is_at(")") || is_at("}}") || is_at("%}"))) break;
        items.push_back(allows_conditional ? parse_expression() : parse_logical());
        if (items.size() == 1 && !is_at(",")) return std::move(items[0]);
    } while (accept(","));
    return make_node(Kind::tuple, std::move(items));
}

Expression ExpressionParser::parse_target(bool allows_attributes) {
    const DepthGuard guard(depth_, max_nesting_depth);
    std::vector<Expression> items;
    do {
        if (!items.empty() && is_at(")")) break;
        if (accept("(")) {
            items.push_back(parse_target(allows_attributes));
            expect(")");
        } else {
            Expression name = make_node(Kind::variable, {}, expect_name());
            if (allows_attributes && accept(".")) name = make_unary(Kind::attribute, std::move(name), expect_name());
            items.push_back(std::move(name));
        }
        if (items.size() == 1 && !is_at(",")) return std::move(items[0]);
    } while (accept(","));
    return make_node(Kind::tuple, std::move(items));
}

Expression ExpressionParser::parse_logical(Kind kind) {
    const bool is_or = kind == Kind::logical_or;
    const auto parse_operand = [&] { return is_or ? parse_logical(Kind::logical_and) : parse_not(); };
    Expression left = parse_operand();
    while (accept(is_or ? "or" : "and")) left = make_node(kind, make_operands(std::move(left), parse_operand()));
    return left;
}

Expression ExpressionParser::parse_not() {
    if (!accept("not")) return parse_binary(0);
    const DepthGuard guard(depth_, max_nesting_depth);
    return make_unary(Kind::logical_not, parse_not());
}

Expression ExpressionParser::parse_binary(size_t level) {
    static const std::vector<std::string_view> symbols[] = {
        {"==", "!=", "<", "<=", ">", ">=", "in"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    const bool is_highest = level + 1 == std::size(symbols);
    const auto parse_operand = [&] { return is_highest ? parse_filter_chain() : parse_binary(level + 1); };
    const auto is_next = [this](std::string_view symbol) { return is_at(symbol); };
    std::vector<Expression> operands = make_operands(parse_operand());
    std::vector<BinaryOperator> operators;
    while (std::ranges::any_of(symbols[level], is_next) || (level == 0 && is_at("not") && is_at("in", 1))) {
        const bool is_negated = accept("not");
        const std::string_view symbol = advance().value.get_text().view();
        operators.push_back(find_operator(is_negated ? "not in" : symbol));
        operands.push_back(parse_operand());
    }
    if (operators.empty()) return std::move(operands[0]);
    Expression result = make_node(level == 0 ? Kind::comparison : Kind::arithmetic, std::move(operands));
    result.operators = std::move(operators);
    return result;
}

Expression ExpressionParser::parse_filter_chain() {
    Expression subject = parse_unary();
    for (;;) {
        if (accept("|")) {
            subject = parse_filter(std::move(subject));
        } else if (accept("is")) {
            subject = parse_test(std::move(subject));
        } else if (is_at("(")) {
            subject = parse_call(Kind::call, std::move(subject));
        } else {
            return subject;
        }
    }
}

Expression ExpressionParser::parse_unary() {
    if (!is_at("-") && !is_at("+")) return parse_postfix(parse_primary());
    const DepthGuard guard(depth_, max_nesting_depth);
    const bool is_plus = advance().value.get_text().view() == "+";
    Expression negated = make_unary(Kind::negation, parse_unary());
    if (is_plus) return make_unary(Kind::negation, std::move(negated));
    return negated;
}

Expression ExpressionParser::parse_postfix(Expression subject) {
    for (;;) {
        if (accept(".")) {
            if (peek().kind == Token::Kind::literal && peek().value.is_integral()) {
                subject = make_node(Kind::item, make_operands(std::move(subject), parse_primary()));
            } else {
                subject = make_unary(Kind::attribute, std::move(subject), expect_name());
            }
        } else if (accept("[")) {
            subject = parse_subscript(std::move(subject));
        } else if (is_at("(")) {
            subject = parse_call(Kind::call, std::move(subject));
        } else {
            return subject;
        }
    }
}

Expression ExpressionParser::parse_primary() {
    if (peek().kind == Token::Kind::name) return parse_name();
    if (peek().kind == Token::Kind::literal) {
        const Value& value = advance().value;
        if (!value.is_string()) return make_node(Kind::literal, {}, value);
        std::string text(value.get_text().view());
        while (peek().kind == Token::Kind::literal && peek().value.is_string())
            text += advance().value.get_text().view();
        return make_node(Kind::literal, {}, Text(text));
    }
    if (accept("(")) {
        Expression inner = is_at(")") ? make_node(Kind::tuple) : parse_tuple();
        expect(")");
        return inner;
    }
    std::vector<Expression> items;
    if (accept("[")) {
        parse_list("]", [&] { items.push_back(parse_expression()); });
        return make_node(Kind::list, std::move(items));
    }
    if (!accept("{")) throw_unexpected_token("an expression");
    parse_list("}", [&] {
        items.push_back(parse_expression());
        expect(":");
        items.push_back(parse_expression());
    });
    return make_node(Kind::mapping, std::move(items));
}

Expression ExpressionParser::parse_name() {
    if (accept("true") || accept("True")) return make_node(Kind::literal, {}, true);
    if (accept("false") || accept("False")) return make_node(Kind::literal, {}, false);
    if (accept("none") || accept("None")) return make_node(Kind::literal, {}, nullptr);
    return make_node(Kind::variable, {}, variables_.emplace_back(expect_name()));
}

Expression ExpressionParser::parse_subscript(Expression subject) {
    const auto parse_bound = [this] {
        return is_at(":") || is_at("]") ? make_node(Kind::literal, {}, nullptr) : parse_expression();
    };
    if (is_at("]")) throw_unexpected_token("an index");
    std::vector<Expression> operands = make_operands(std::move(subject), parse_bound());
    const bool is_slice = accept(":");
    if (is_slice) {
        operands.push_back(parse_bound());
        if (!is_at("]")) expect(":");
        operands.push_back(parse_bound());
    }
    expect("]");
    return make_node(is_slice ? Kind::slice : Kind::item, std::move(operands));
}

Expression ExpressionParser::parse_call(Kind kind, Expression subject, Value name) {
    std::vector<Expression> operands = make_operands(std::move(subject));
    if (!accept("(")) return make_node(kind, std::move(operands), std::move(name));
    parse_list(")", [&] {
        if (accept("*")) {
            operands.push_back(make_unary(Kind::star_argument, parse_expression()));
        } else if (accept("**")) {
            operands.push_back(make_unary(Kind::double_star_argument, parse_expression()));
        } else if (is_at("=", 1)) {
            const Text keyword = expect_name();
            advance();
            operands.push_back(make_unary(Kind::keyword_argument, parse_expression(), keyword));
        } else {
            operands.push_back(parse_expression());
        }
    });
    return make_node(kind, std::move(operands), std::move(name));
}

Expression ExpressionParser::parse_filter(Expression subject) {
    const Text name = expect_name();
    Expression result = parse_call(Kind::filter, std::move(subject), name);
    result.builtin = find_filter(name.view());
    return result;
}

Expression ExpressionParser::parse_test(Expression subject) {
    const bool is_negated = accept("not");
    const Text name = expect_name();
    const bool has_operand = peek().kind == Token::Kind::literal || is_at("[") || is_at("{") ||
                             (peek().kind == Token::Kind::name && !is_at("else") && !is_at("or") && !is_at("and"));
    Expression result =
        has_operand ? make_node(Kind::test, make_operands(std::move(subject), parse_postfix(parse_primary())), name)
                    : parse_call(Kind::test, std::move(subject), name);
    result.builtin = find_test(name.view());
    if (is_negated) return make_unary(Kind::logical_not, std::move(result));
    return result;
}

}  // namespace runnel::jinja
