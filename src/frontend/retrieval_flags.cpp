#include "frontend/retrieval_flags.h"

#include <climits>

namespace runnel {

void declare_retrieval_flags(Flags& flags, RetrievalOptions& options, std::optional<Pooling>& pooling) {
    const auto store = [&pooling](const std::string& name) {
        pooling = name == "mean"   ? Pooling::Mean
                  : name == "cls"  ? Pooling::First
                  : name == "last" ? Pooling::Last
                                   : Pooling::None;
        if (name == "rank") pooling.reset();  // llama-server's value for reranking
    };
    flags.begin_section("Embeddings");
    flags.add_callback("--pooling MODE", "pooling type: none, mean, cls or last (default: from the model)", store)
        .set_choices({"none", "mean", "cls", "last", "rank"})
        .set_env("LLAMA_ARG_POOLING");
    flags
        .add_option("--embd-normalize N", options.norm,
                    "embedding normalization: -1 = none, 0 = max absolute int16, N = p-norm (default: 2, Euclidean)")
        .set_range(-1, INT_MAX);
    flags.add_option("--truncate", options.truncate, "truncate inputs over the token limit instead of rejecting them");
}

}  // namespace runnel
