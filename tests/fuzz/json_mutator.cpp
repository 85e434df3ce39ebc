#include "json_mutator.h"

#include <map>
#include <random>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "fuzz_target.h"

namespace runnel::fuzz {
namespace {

/// One value of every JSON type, and the boundary values of conversions and limits.
constexpr std::string_view edge_values = R"([null, true, false, "", [], {}, [[]], [null], 0, -0.0, 1, -1, 2, 3, 0.5,
    -1.5, 31, 32, 255, 4096, 65536, 2147483647, 2147483648, -2147483649, 4294967295, 4294967296, 9007199254740991,
    9223372036854775807, -9223372036854775808, 18446744073709551615, 1e-320, 1e37, 1e39, 1.7976931348623157e308])";

class JsonMutator {
public:
    explicit JsonMutator(unsigned seed) : random_(seed) {}

    void mutate(Json& root) {
        static const Json edges = parse_json(edge_values, "the edge values");
        Json& value = pick_value(root);
        switch (pick_index(8)) {
            case 0:
                value = edges[pick_index(edges.size())];
                break;
            case 1:
                value = Json(pick_value(root));
                break;
            case 2:
                if (value.is_structured() && !value.empty()) value.erase(pick_child(value));
                break;
            case 3:
            case 4:
                add_child(value, Json(pick_value(root)));
                break;
            default:
                perturb_value(value);
        }
    }

private:
    size_t pick_index(size_t count) { return random_() % count; }

    Json::iterator pick_child(Json& container) { return std::next(container.begin(), pick_index(container.size())); }

    /// Picks by a random walk from `root`, so that a long array is not mutated more often than a scalar sibling.
    Json& pick_value(Json& root) {
        Json* value = &root;
        while (value->is_structured() && !value->empty() && pick_index(6) != 0) value = &*pick_child(*value);
        return *value;
    }

    static std::string mutate_text(std::string text) {
        const size_t size = text.size();
        text.resize(size + 32);
        text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
        return text;
    }

    /// Appends `value` to an array. An object gets a member seen in any input, which crosses over the seeds.
    void add_child(Json& container, Json value) {
        static std::map<std::string, Json> member_pool;
        if (container.is_array()) return container.push_back(std::move(value));
        if (!container.is_object()) return;
        if (!container.empty()) {
            const auto member = pick_child(container);
            if (member_pool.size() == 1024) member_pool.erase(std::next(member_pool.begin(), pick_index(1024)));
            member_pool[member.key()] = *member;
        }
        if (member_pool.empty()) return;
        const auto& [key, pooled_value] = *std::next(member_pool.begin(), pick_index(member_pool.size()));
        container[pick_index(8) == 0 ? mutate_text(key) : key] = pick_index(4) == 0 ? value : pooled_value;
    }

    void perturb_value(Json& value) {
        if (value.is_string()) {
            value = mutate_text(value.get<std::string>());
        } else if (value.is_boolean()) {
            value = value == false;
        } else if (value.is_number_float()) {
            value = value.get<double>() * (pick_index(2) == 0 ? -0.1 : 3);
        } else if (value.is_number()) {
            value = static_cast<int64_t>(value.get<uint64_t>() + pick_index(9) - 4);
        } else {
            add_child(value, nullptr);
        }
    }

    std::mt19937 random_;
};

}  // namespace

std::optional<std::string> mutate_json(std::string_view text, unsigned seed) {
    Json root;
    if (!try_run([&] { root = parse_json(text, "the input"); })) return std::nullopt;
    JsonMutator(seed).mutate(root);
    return dump_json(root);
}

}  // namespace runnel::fuzz
