#include "cli/compat_flags.h"

#include <format>
#include <string_view>

#include "base/error.h"
#include "base/format.h"
#include "base/text.h"
#include "frontend/console.h"

namespace runnel {
namespace {

struct CompatFlag {
    std::string_view declaration;
    std::string_view env_suffix;    ///< without the LLAMA_ARG_ prefix
    std::string_view no_op_values;  ///< space-separated values that disable an unsupported feature
    std::string_view hint;          ///< appended to the error for an unsupported flag
};

constexpr CompatFlag ignored_flags[] = {
    // Devices and memory.
    {"-dev, --device X", "DEVICE"},
    {"-sm, --split-mode X", "SPLIT_MODE"},
    {"-ts, --tensor-split X", "TENSOR_SPLIT"},
    {"-mg, --main-gpu X", "MAIN_GPU"},
    {"-ot, --override-tensor X", "OVERRIDE_TENSOR"},
    {"-cmoe, --cpu-moe", "CPU_MOE"},
    {"-ncmoe, --n-cpu-moe X", "N_CPU_MOE"},
    {"-fitt, --fit-target, -fitc, --fit-ctx, -mmdev, --mmproj-device, --mtmd-batch-max-tokens X"},
    {"-kvo, --kv-offload | -nkvo, --no-kv-offload", "KV_OFFLOAD"},
    {"--op-offload | --no-op-offload"},
    {"--mmproj-offload | --no-mmproj-offload", "MMPROJ_OFFLOAD"},
    {"--repack | -nr, --no-repack", "REPACK"},
    {"--no-host", "NO_HOST"},
    {"--mlock", "MLOCK"},
    {"--mmap | --no-mmap", "MMAP"},
    {"-dio, --direct-io | -ndio, --no-direct-io", "DIO"},
    {"-lm, --load-mode X", "LOAD_MODE"},
    {"-lzm, --lazy-mode X", "LAZY_MODE"},
    {"-ncffn, --n-cpu-ffn X", "N_CPU_FFN"},
    {"--moe-cache-mib, --moe-cache-cpu-share, --models-memory-margin X"},
    {"--numa X", "NUMA"},
    {"--check-tensors"},
    {"--warmup | --no-warmup"},
    {"-bs, --backend-sampling", "BACKEND_SAMPLING"},
    {"--sleep-idle-seconds X"},
    // Threads.
    {"-tb, --threads-batch X"},
    {"--threads-http X", "THREADS_HTTP"},
    {"-C, --cpu-mask, -Cr, --cpu-range, -Cb, --cpu-mask-batch, -Crb, --cpu-range-batch X"},
    {"--cpu-strict, --cpu-strict-batch, --prio, --prio-batch, --poll, --poll-batch X"},
    // Batching and KV cache.
    {"-cb, --cont-batching | -nocb, --no-cont-batching", "CONT_BATCHING"},
    {"-kvu, --kv-unified | -no-kvu, --no-kv-unified", "KV_UNIFIED"},
    {"--cache-idle-slots | --no-cache-idle-slots", "CACHE_IDLE_SLOTS"},
    {"--cache-reuse X", "CACHE_REUSE"},
    {"-ctxcp, --ctx-checkpoints, --swa-checkpoints X", "CTX_CHECKPOINTS"},
    {"-cms, --checkpoint-min-step X", "CHECKPOINT_MIN_SPACING_NT"},
    {"-dt, --defrag-thold X", "DEFRAG_THOLD"},
    {"-sps, --slot-prompt-similarity X"},
    {"--slot-save-path X"},
    {"--swa-full", "SWA_FULL"},
    // Logs and routes.
    {"-v, --verbose, --log-verbose"},
    {"-lv, --verbosity, --log-verbosity X", "LOG_VERBOSITY"},
    {"--log-prefix | --no-log-prefix", "LOG_PREFIX"},
    {"--log-timestamps | --no-log-timestamps", "LOG_TIMESTAMPS"},
    {"--log-prompts-dir X"},
    {"--perf | --no-perf", "PERF"},
    {"-e, --escape | --no-escape"},
    {"--embedding, --embeddings", "EMBEDDINGS"},
    {"--rerank, --reranking", "RERANKING"},
    {"--metrics", "ENDPOINT_METRICS"},
    {"--props", "ENDPOINT_PROPS"},
    {"--slots | --no-slots", "ENDPOINT_SLOTS"},
    {"--tags X", "TAGS"},
    {"--sse-ping-interval X", "SSE_PING_INTERVAL"},
    {"--cors-methods, --cors-headers X"},
    {"--cors-credentials | --no-cors-credentials"},
    {"--ui-config, --webui-config, --ui-config-file, --webui-config-file X"},
    // Parameters of unsupported features.
    {"--keep X"},
    {"--dynatemp-exp, --mirostat-lr, --mirostat-ent, --adaptive-decay X"},
    {"--pooling, --embd-normalize, --models-max, --tools-runtime X"},
    {"--spm-infill, --models-autoload, --no-models-autoload"},
    // Speculative decoding, which never changes the output.
    {"-ngld, --gpu-layers-draft, --n-gpu-layers-draft, --spec-draft-ngl X", "N_GPU_LAYERS_DRAFT"},
    {"-devd, --device-draft, --spec-draft-device, -cd, --ctx-size-draft X"},
    {"-ctkd, --cache-type-k-draft, --spec-draft-type-k X", "SPEC_DRAFT_CACHE_TYPE_K"},
    {"-ctvd, --cache-type-v-draft, --spec-draft-type-v X", "SPEC_DRAFT_CACHE_TYPE_V"},
    {"-td, --threads-draft, --spec-draft-threads, -tbd, --threads-batch-draft, --spec-draft-threads-batch X"},
    {"-Cd, --cpu-mask-draft, --spec-draft-cpu-mask, -Crd, --cpu-range-draft, --spec-draft-cpu-range X"},
    {"-Cbd, --cpu-mask-batch-draft, --spec-draft-cpu-mask-batch X"},
    {"--cpu-strict-draft, --spec-draft-cpu-strict, --cpu-strict-batch-draft, --spec-draft-cpu-strict-batch X"},
    {"--prio-draft, --spec-draft-prio, --prio-batch-draft, --spec-draft-prio-batch X"},
    {"--poll-draft, --spec-draft-poll, --poll-batch-draft, --spec-draft-poll-batch X"},
    {"-otd, --override-tensor-draft, --spec-draft-override-tensor X"},
    {"-ncmoed, --n-cpu-moe-draft, --spec-draft-n-cpu-moe, --spec-draft-ncmoe X"},
    {"-cmoed, --cpu-moe-draft, --spec-draft-cpu-moe"},
    {"--spec-draft-p-split, --draft-p-split, --spec-draft-sampling X"},
    {"--spec-draft-backend-sampling | --no-spec-draft-backend-sampling"},
    {"--spec-ngram-size-n, --spec-ngram-size-m, --spec-ngram-min-hits X"},
    {"--spec-ngram-mod-n-min, --spec-ngram-mod-n-max, --spec-ngram-mod-n-match X"},
    {"--spec-ngram-simple-size-n, --spec-ngram-simple-size-m, --spec-ngram-simple-min-hits X"},
    {"--spec-ngram-map-k-size-n, --spec-ngram-map-k-size-m, --spec-ngram-map-k-min-hits X"},
    {"--spec-ngram-map-k4v-size-n, --spec-ngram-map-k4v-size-m, --spec-ngram-map-k4v-min-hits X"},
    {"-lcs, --lookup-cache-static, -lcd, --lookup-cache-dynamic X"},
    {"--spec-default"},
};

/// Ignored flags with an optional value; older scripts omit the value.
constexpr CompatFlag ignored_mode_flags[] = {
    {"-fa, --flash-attn X", "FLASH_ATTN"},
    {"-fit, --fit X", "FIT"},
    {"--log-colors X", "LOG_COLORS"},
};

constexpr std::string_view proxy_hint = "use a reverse proxy";
constexpr std::string_view download_hint = "download the file and pass its path, or use -hf";
constexpr std::string_view model_hint = "it selects a model of another architecture; use -m or -hf";
constexpr std::string_view draft_hint = "Runnel always verifies drafts";

constexpr CompatFlag unsupported_flags[] = {
    // Model.
    {"--control-vector, --control-vector-scaled, --control-vector-layer-range X"},
    {"--override-kv X"},
    {"--rope-scaling X", "ROPE_SCALING_TYPE", "none"},
    {"--rope-scale X", "ROPE_SCALE", "1"},
    {"--rope-freq-base X", "ROPE_FREQ_BASE", "0"},
    {"--rope-freq-scale X", "ROPE_FREQ_SCALE", "0 1"},
    {"--yarn-orig-ctx X", "YARN_ORIG_CTX", "0"},
    {"--yarn-ext-factor X", "YARN_EXT_FACTOR", "-1 0"},
    {"--yarn-attn-factor X", "YARN_ATTN_FACTOR", "-1 1"},
    {"--yarn-beta-slow X", "YARN_BETA_SLOW", "-1 1"},
    {"--yarn-beta-fast X", "YARN_BETA_FAST", "-1 32"},
    {"--context-shift | --no-context-shift", "CONTEXT_SHIFT", "off", "raise --ctx-size; KV cache is allocated lazily"},
    {"-mu, --model-url X", "MODEL_URL", "", download_hint},
    {"-mmu, --mmproj-url X", "MMPROJ_URL", "", download_hint},
    {"-dr, --docker-repo X", "DOCKER_REPO", "", download_hint},
    {"--models-dir, --models-preset X", "", "", "only `runnel serve` supports multiple models"},
    {"--rpc X", "RPC"},
    {"--shard, --ple X", "SHARD", "", "put the parts of a split model in one directory"},
    {"--kv-unified-per-slot X", "KV_UNIFIED_PER_SLOT", "0", "use --ctx-size"},
    {"--embd-gemma-default, --gpt-oss-20b-default, --gpt-oss-120b-default", "", "", model_hint},
    {"--fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default", "", "", model_hint},
    {"--fim-qwen-30b-default, --fim-qwen-7b-spec, --fim-qwen-14b-spec", "", "", model_hint},
    {"--vision-gemma-4b-default, --vision-gemma-12b-default", "", "", model_hint},
    // Commands in the form of flags.
    {"-cl, --cache-list", "", "", "use `runnel list`"},
    {"--completion-bash", "", "", "use `runnel completion bash`"},
    {"--list-devices", "", "", "Runnel uses the CPU or, with -ngl, one NVIDIA GPU"},
    // Sampling.
    {"--mirostat X", "", "0"},
    {"--dynatemp-range X", "", "0"},
    {"--adaptive-target X", "", "-1"},
    {"--spec-synth-len X", "SPEC_SYNTH_LEN", "", draft_hint},
    {"--spec-synth-rates X", "SPEC_SYNTH_RATES", "", draft_hint},
    {"-l, --logit-bias X", "", "", "send logit_bias in the request"},
    {"-r, --reverse-prompt X", "", "", "send stop in the request"},
    // Chat.
    {"--jinja | --no-jinja", "JINJA", "on", "Runnel always uses the Jinja template"},
    {"--skip-chat-parsing | --no-skip-chat-parsing", "SKIP_CHAT_PARSING", "off"},
    {"--reasoning-effort X", "REASONING_EFFORT", "default", "use --reasoning-budget"},
    {"--reasoning-budget-message X", "THINK_BUDGET_MESSAGE"},
    {"--chat-input-special | --no-chat-input-special", "CHAT_INPUT_SPECIAL", "off",
     "special tokens in a user's message are always encoded as text"},
    {"-sp, --special"},
    // Server.
    {"--ssl-key-file X", "SSL_KEY_FILE", "", proxy_hint},
    {"--ssl-cert-file X", "SSL_CERT_FILE", "", proxy_hint},
    {"--api-prefix X", "API_PREFIX", "", proxy_hint},
    {"--path X", "STATIC_PATH", "", proxy_hint},
    {"--reuse-port", "REUSE_PORT", "off", proxy_hint},
    {"--connect", "CONNECT", "off", proxy_hint},
    {"--service-sock X", "SERVICE_SOCK"},
    {"--tools X", "TOOLS"},
    {"--mcp-servers-config X", "MCP_SERVERS_CONFIG"},
    {"--mcp-servers-json X", "MCP_SERVERS_JSON"},
    {"-ag, --agent | -no-ag, --no-agent", "AGENT", "off"},
    {"--ui-mcp-proxy, --webui-mcp-proxy | --no-ui-mcp-proxy, --no-webui-mcp-proxy", "UI_MCP_PROXY", "off"},
};

/// Returns true if `a` and `b` parse to the same T, so that "0.0" equals "0" and "false" equals "off".
template <typename T>
bool is_equal_as(const std::string& a, const std::string& b) try {
    return parse_as<T>(a) == parse_as<T>(b);
} catch (const Error&) {
    return false;
}

void reject_unless_no_op(const CompatFlag& flag, const std::string& value) {
    if (value.empty()) return;
    const std::vector<std::string> no_op_values = split_list(flag.no_op_values, " ");
    for (const std::string& no_op : no_op_values) {
        if (to_lower(value) == no_op || is_equal_as<double>(value, no_op) || is_equal_as<bool>(value, no_op)) return;
    }
    const bool has_no_op_value = !no_op_values.empty() && flag.declaration.ends_with(" X");
    throw_error("not supported{}{}{}", has_no_op_value ? " with a value other than " + no_op_values[0] : "",
                flag.hint.empty() ? "" : "; ", flag.hint);
}

Flag& bind_env(Flag& flag, std::string_view env_suffix) {
    return env_suffix.empty() ? flag : flag.set_env(std::format("LLAMA_ARG_{}", env_suffix));
}

}  // namespace

CompatFlags::CompatFlags(Flags& flags) {
    const auto declare_ignored = [&](const CompatFlag& flag) -> Flag& {
        Flag& declared = bind_env(flags.add_callback(flag.declaration, "", [](const std::string&) {}), flag.env_suffix);
        ignored_.push_back(&declared);
        return declared;
    };
    for (const CompatFlag& flag : ignored_flags) declare_ignored(flag);
    for (const CompatFlag& flag : ignored_mode_flags) {
        declare_ignored(flag)
            .set_choices({"on", "off", "auto", "true", "false", "1", "0", "-1", "enabled", "disabled"})
            .set_implicit_value("on");
    }
    for (const CompatFlag& flag : unsupported_flags) {
        const auto check_value = [&flag](const std::string& value) { reject_unless_no_op(flag, value); };
        bind_env(flags.add_callback(flag.declaration, "", check_value), flag.env_suffix);
    }
}

std::string CompatFlags::format_notice() const {
    std::vector<std::string> names;
    for (const Flag* flag : ignored_) {
        if (!flag->get_source().empty()) names.push_back(flag->get_source());
    }
    return names.empty() ? "" : std::format("note: accepted without effect: {}", join_items(names, ", "));
}

void CompatFlags::log_notice() const {
    if (const std::string notice = format_notice(); !notice.empty()) log_line(notice);
}

}  // namespace runnel
