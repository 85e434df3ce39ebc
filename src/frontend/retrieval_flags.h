#pragma once

#include "frontend/flags.h"
#include "service/service_options.h"

namespace runnel {

/// Declares the flags for embedding and reranking models. `options` and `pooling` must outlive flags.parse().
void declare_retrieval_flags(Flags& flags, RetrievalOptions& options, std::optional<Pooling>& pooling);

}  // namespace runnel
