#include "service/sampler_names.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "base/format.h"
#include "base/text.h"
#include "base/utf8.h"

namespace runnel {
namespace {

struct SamplerName {
    SamplerKind kind;
    char letter;
    std::string_view name;
    std::string_view alias;
};

constexpr auto sampler_names = std::to_array<SamplerName>({
    {SamplerKind::Penalties, 'e', "penalties"},
    {SamplerKind::Dry, 'd', "dry"},
    {SamplerKind::TopNSigma, 's', "top_n_sigma"},
    {SamplerKind::TopK, 'k', "top_k"},
    {SamplerKind::TypicalP, 'y', "typ_p", "typ"},
    {SamplerKind::TopP, 'p', "top_p", "nucleus"},
    {SamplerKind::MinP, 'm', "min_p"},
    {SamplerKind::Xtc, 'x', "xtc"},
    {SamplerKind::Temperature, 't', "temperature", "temp"},
});

/// Maps "top_k", "Top-K" and "topk" to the same string.
std::string normalize_sampler_name(std::string_view name) {
    std::string key = to_lower(name);
    std::erase_if(key, [](char c) { return c == '_' || c == '-'; });
    return key;
}

void append_sampler(const SamplerName& sampler, SamplerOrder& order) {
    if (std::ranges::contains(order, sampler.kind)) throw_error("samplers may contain {} only once", sampler.name);
    order.push_back(sampler.kind);
}

}  // namespace

std::string_view get_sampler_name(SamplerKind kind) {
    return std::ranges::find(sampler_names, kind, &SamplerName::kind)->name;
}

void add_sampler_by_name(std::string_view name, SamplerOrder& order) {
    constexpr size_t max_name_bytes = 32;
    name = utf8::truncate(name, max_name_bytes);
    const std::string key = normalize_sampler_name(name);
    // These samplers are always disabled, since a value that would enable one is rejected.
    if (key.empty() || key == "adaptivep" || key == "tfsz" || key == "tfs") return;
    // SillyTavern lists both typ_p and its older name.
    if (key == "typicalp" || key == "typical") {
        if (!std::ranges::contains(order, SamplerKind::TypicalP)) order.push_back(SamplerKind::TypicalP);
        return;
    }
    for (const SamplerName& sampler : sampler_names) {
        if (key == normalize_sampler_name(sampler.name) || key == sampler.alias) return append_sampler(sampler, order);
    }
    throw_error("samplers has the unknown name '{}'; expected one of {}", name,
                join_items(sampler_names | std::views::transform(&SamplerName::name), ", "));
}

SamplerOrder parse_sampler_letters(std::string_view letters) {
    constexpr std::string_view disabled_letters = "af";  // adaptive-p and tail-free
    SamplerOrder order;
    for (const char letter : letters) {
        const auto* sampler = std::ranges::find(sampler_names, letter, &SamplerName::letter);
        if (sampler != sampler_names.end()) {
            append_sampler(*sampler, order);
        } else if (!disabled_letters.contains(letter)) {
            throw_error("a samplers string may contain only the letters edskypmxt");
        }
    }
    return order;
}

}  // namespace runnel
