#include "service/model_description.h"

#include <algorithm>
#include <map>

#include "chat/chat_format.h"
#include "models/model_check.h"

namespace runnel {

ModelDescription describe_service(const Service& service) {
    const ModelInfo& info = service.get_info();
    return {.path = service.get_options().files.model,
            .architecture = info.architecture,
            .weight_type = info.weight_type,
            .parameter_count = info.parameter_count,
            .weight_bytes = info.weight_bytes,
            .context_length = info.context_length,
            .hidden_size = info.hidden_size,
            .is_generator = info.kind == TextModelKind::Generator,
            .has_vision = info.vision.has_value(),
            .has_reasoning = service.get_chat_template().get_capabilities().parses_think_block,
            .chat_template = service.get_chat_template().get_source()};
}

ModelDescription read_model_description(const ServiceOptions& options) {
    const ModelFiles& files = options.files;
    const Checkpoint checkpoint = open_checkpoint(files.model);
    const ModelSummary summary = check_model(checkpoint);
    if (summary.kind != ModelKind::Text) throw_error("{} is not a text model", files.model.string());
    const Tokenizer tokenizer(checkpoint.metadata);
    const ChatTemplate chat_template = load_chat_template(checkpoint.metadata, tokenizer, options.chat_template);

    std::map<BlockType, int64_t> counts;  // weights per type
    for (const Tensor& tensor : checkpoint.tensors) counts[tensor.type] += tensor.count_rows() * tensor.count_columns();
    const BlockType stored_type = std::ranges::max_element(counts, {}, &decltype(counts)::value_type::second)->first;

    const bool is_generator = summary.text_kind == TextModelKind::Generator;
    int max_context = summary.trained_context_length;
    if (!is_generator) max_context = std::min(max_context, summary.retrieval.max_tokens);
    const int context = options.engine.context_length > 0 ? options.engine.context_length : max_context;
    return {.path = files.model,
            .architecture = checkpoint.metadata.get<std::string>("general.architecture"),
            .weight_type = std::string(get_block_info(files.quantize.value_or(stored_type)).name),
            .parameter_count = summary.parameter_count,
            .weight_bytes = summary.weight_bytes,
            .context_length = is_generator ? context : std::min(context, max_context),
            .hidden_size = summary.hidden_size,
            .is_generator = is_generator,
            .has_vision = files.load_vision && (!files.mmproj.empty() ||
                                                (is_directory(files.model) && open_hf_vision_checkpoint(files.model))),
            .has_reasoning = chat_template.get_capabilities().parses_think_block,
            .chat_template = chat_template.get_source()};
}

}  // namespace runnel
