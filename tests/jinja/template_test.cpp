// Tests of behavior that has no Jinja2 reference. test_jinja.py compares the rest with Jinja2.

#include "jinja/template.h"

#include <string>
#include <thread>

#include <gtest/gtest.h>

#include "base/error.h"

namespace runnel::jinja {
namespace {

TEST(JinjaTemplate, ConcurrentRendersHaveSeparateBudgets) {
    const Template program("a {#- b #}{% for i in range(200) %}{{ '<' '[' + name + ']>' }}{% endfor %}");
    std::vector<std::jthread> threads;
    for (const std::string name : {"one", "two", "three", "four"}) {
        threads.emplace_back([&program, name] {
            std::string expected = "a";
            for (int i = 0; i < 200; ++i) expected += "<[" + name + "]>";
            for (int iteration = 0; iteration < 20; ++iteration) {
                EXPECT_EQ(program.render({{"name", Text(name)}}, 0, {.max_steps = 10'000}).view(), expected);
            }
        });
    }
}

TEST(JinjaTemplate, MemoryLimitCountsOnlyLiveValues) {
    const Limits limits{.max_bytes = 1 << 20};
    const std::string loop = "{% set kept = namespace(all=[]) %}{% for i in range(100) %}{% set s = 'x' * 20000 %}";
    EXPECT_NO_THROW(Template(loop + "{% endfor %}").render({}, 0, limits));
    EXPECT_THROW(Template(loop + "{% set kept.all = kept.all + [s] %}{% endfor %}").render({}, 0, limits), Error);
}

TEST(JinjaTemplate, RejectsInvalidUtf8) {
    EXPECT_THROW(Template("a\xFF"), Error);
}

}  // namespace
}  // namespace runnel::jinja
