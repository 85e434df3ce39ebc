#include "engine/model_info.h"

#include "base/error.h"

namespace runnel {

void ModelInfo::throw_unsupported(std::string_view reason) const {
    throw_error("the model is {}, which {}", describe_kind(kind), reason);
}

void ModelInfo::require_generator() const {
    if (kind != TextModelKind::Generator) throw_unsupported("cannot generate text");
}

void ModelInfo::require_embeddings() const {
    if (kind == TextModelKind::Generator) throw_unsupported("does not support embeddings");
}

void ModelInfo::require_reranker() const {
    if (kind != TextModelKind::Colbert) throw_unsupported("cannot rerank; expected a ColBERT model without --pooling");
}

}  // namespace runnel
