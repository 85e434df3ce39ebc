#include "frontend/sampler_flags.h"

#include <climits>
#include <utility>

#include "ops/sampling/penalties.h"
#include "service/sampler_names.h"

namespace runnel {
namespace {

/// Decodes the backslash escapes for newline, carriage return, tab, backslash and quotes. Other backslashes are kept.
std::string unescape_text(std::string_view text) {
    constexpr std::string_view letters = "nrt\\\"'";
    constexpr std::string_view replacements = "\n\r\t\\\"'";
    std::string result;
    for (size_t i = 0; i < text.size(); ++i) {
        const size_t escape = text[i] == '\\' && i + 1 < text.size() ? letters.find(text[i + 1]) : letters.npos;
        result += escape == letters.npos ? text[i] : replacements[escape];
        if (escape != letters.npos) ++i;
    }
    return result;
}

void declare_dry_flags(Flags& flags, DryOptions& dry) {
    auto store_breaker = [&dry, is_first = true](const std::string& text) mutable {
        if (std::exchange(is_first, false) || text == "none") dry.breakers.clear();
        if (text != "none") dry.breakers.push_back(unescape_text(text));
        check_dry_breakers(dry.breakers);
    };
    flags.add_option("--dry-multiplier X", dry.multiplier, "DRY repetition penalty multiplier; 0 = disabled")
        .set_range(0, 100);
    flags.add_option("--dry-base X", dry.base, "DRY penalty base, per repeated token (default: 1.75)")
        .set_range(1, 100);
    flags.add_option("--dry-allowed-length N", dry.allowed_length, "tokens that may repeat unpenalized (default: 2)")
        .set_range(0, DryOptions::max_length);
    flags.add_option("--dry-penalty-last-n N", dry.last_n, "DRY window in tokens (default: 64; -1 = entire context)")
        .set_range(-1, INT_MAX);
    flags.add_callback("--dry-sequence-breaker TEXT",
                       R"(DRY sequence breaker, or none; may be repeated (default: \n, :, " and *))", store_breaker);
}

}  // namespace

void declare_sampler_flags(Flags& flags, SamplingOverrides& sampling) {
    const auto store_names = [&sampling](const std::string& text) {
        if (text.empty()) return;
        SamplerOrder& order = sampling.order.emplace();
        for (const std::string& name : split_list(text, ";,")) add_sampler_by_name(name, order);
    };
    const auto store_letters = [&sampling](const std::string& text) {
        if (!text.empty()) sampling.order = parse_sampler_letters(text);
    };
    flags.add_option("--temp, --temperature X", sampling.temperature, "sampling temperature; 0 = greedy")
        .set_range(-1, 100)
        .set_env("LLAMA_ARG_TEMPERATURE");
    flags.add_option("--top-k N", sampling.top_k, "top-k sampling, in tokens; 0 = disabled").set_env("LLAMA_ARG_TOP_K");
    flags.add_option("--top-p P", sampling.top_p, "top-p (nucleus) sampling; 1 = disabled")
        .set_range(0, 1)
        .set_env("LLAMA_ARG_TOP_P");
    flags.add_option("--min-p P", sampling.min_p, "min-p sampling, relative to the top token; 0 = disabled")
        .set_range(0, 1)
        .set_env("LLAMA_ARG_MIN_P");
    flags.add_option("--repeat-penalty X", sampling.repeat_penalty, "repetition penalty; 1 = disabled")
        .set_range(0.01, 100)
        .set_env("LLAMA_ARG_REPEAT_PENALTY");
    flags.add_option("--presence-penalty X", sampling.presence_penalty, "presence penalty; 0 = disabled")
        .set_range(-100, 100)
        .set_env("LLAMA_ARG_PRESENCE_PENALTY");
    flags.add_option("--frequency-penalty X", sampling.frequency_penalty, "frequency penalty; 0 = disabled")
        .set_range(-100, 100)
        .set_env("LLAMA_ARG_FREQUENCY_PENALTY");
    flags.add_option("--repeat-last-n N", sampling.repeat_last_n, "penalty window in tokens; -1 = entire context")
        .set_range(-1, INT_MAX);
    flags.add_option("--typical, --typical-p P", sampling.typical_p, "locally typical sampling; 1 = disabled")
        .set_range(0, 1);
    flags.add_option("--top-n-sigma, --top-nsigma X", sampling.top_n_sigma,
                     "top-n-sigma sampling, in standard deviations below the top logit; 0 or less = disabled");
    flags.add_option("--xtc-probability P", sampling.xtc.probability, "probability of applying XTC; 0 = disabled")
        .set_range(0, 1);
    flags.add_option("--xtc-threshold P", sampling.xtc.threshold, "XTC token probability threshold (default: 0.1)")
        .set_range(0, 1);
    declare_dry_flags(flags, sampling.dry);
    Flag& sampler_names = flags.add_callback(
        "--samplers NAMES",
        "sampler order (default: penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature)", store_names);
    flags.add_callback("--sampler-seq, --sampling-seq LETTERS", "order as letters (default: edskypmxt)", store_letters)
        .exclude_flag(sampler_names);
}

}  // namespace runnel
