#pragma once

#include <string_view>
#include <vector>

#include "jinja/ast.h"
#include "jinja/lexer.h"

namespace runnel::jinja {

/// A token cursor and recursive descent parser for expressions. Sets `line` to that of the last consumed token.
class ExpressionParser {
public:
    using Kind = Expression::Kind;

    ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

    const Token& peek(size_t lookahead = 0) const;
    const Token& advance();
    /// Returns whether the token at `lookahead` is the name, symbol or delimiter `text`.
    bool is_at(std::string_view text, size_t lookahead = 0) const;
    bool accept(std::string_view text);
    void expect(std::string_view text);
    Text expect_name();
    [[noreturn]] void throw_unexpected_token(std::string_view expected) const;

    /// Returns the nesting counter, which statements and expressions share.
    int& get_depth() { return depth_; }

    /// Returns the name of every variable reference parsed so far, in order.
    const std::vector<Text>& get_variables() const { return variables_; }

    Expression make_node(Kind kind, std::vector<Expression> operands = {}, Value value = {}) const;

    Expression parse_expression();
    /// Parses one expression or a comma-separated tuple. Stops before `if` unless `allows_conditional` is set.
    Expression parse_tuple(bool allows_conditional = true);
    /// Parses an assignment target: a name, a tuple of targets or, with `allows_attributes`, a namespace attribute.
    Expression parse_target(bool allows_attributes);
    /// Parses the name and arguments of one filter, applied to `subject`.
    Expression parse_filter(Expression subject);

    /// Calls `parse_element` for each element of a comma-separated list, then consumes `delimiter`.
    template <typename ParseElement>
    void parse_list(std::string_view delimiter, const ParseElement& parse_element) {
        while (!accept(delimiter)) {
            parse_element();
            if (!is_at(delimiter)) expect(",");
        }
    }

private:
    Expression make_unary(Kind kind, Expression operand, Value value = {}) const;

    // Precedence levels, from lowest to highest.
    Expression parse_logical(Kind kind = Kind::logical_or);  ///< logical_or, then logical_and
    Expression parse_not();
    Expression parse_binary(size_t level);  ///< from level 0 (comparisons) to level 4 (`**`)
    Expression parse_filter_chain();
    Expression parse_unary();
    Expression parse_postfix(Expression subject);
    Expression parse_primary();

    Expression parse_name();
    Expression parse_subscript(Expression subject);
    Expression parse_test(Expression subject);
    /// Returns a node whose operands are `subject` and the parenthesized arguments, if any follow.
    Expression parse_call(Kind kind, Expression subject, Value name = {});

    std::vector<Token> tokens_;
    size_t position_ = 0;
    int& line_;
    int depth_ = 0;
    std::vector<Text> variables_;
};

}  // namespace runnel::jinja
