#include "frontend/flags.h"

#include <cstdlib>

#include <gmock/gmock.h>

#include "base/error.h"
#include "cli/compat_flags.h"
#include "frontend/console.h"
#include "frontend/service_flags.h"

namespace runnel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Arguments split_arguments(std::string_view line) {
    return split_list(line, " ");
}

ServiceOptions resolve_options(std::string_view line, std::string* notice = nullptr) {
    Flags flags("serve", "");
    const ServiceFlags service(flags);
    const CompatFlags compat_flags(flags);
    flags.parse(split_arguments(line));
    if (notice != nullptr) *notice = compat_flags.format_notice();
    return service.resolve_options();
}

class FlagsTest : public testing::Test {
protected:
    /// Offline mode prevents a faulty test from accessing the network.
    FlagsTest() { set_env("HF_HUB_OFFLINE", "1"); }
    ~FlagsTest() override {
        for (const char* name : env_names_) unsetenv(name);
    }

    void set_env(const char* name, const char* value) {
        setenv(name, value, 1);
        env_names_.push_back(name);
    }

private:
    std::vector<const char*> env_names_;
};

TEST_F(FlagsTest, AcceptsValuesAndPositionalsWithLeadingDash) {
    std::string system;
    std::string first;
    std::string second;
    std::vector<std::string> images;
    Flags flags("run", "");
    flags.add_option("FIRST", first, "");
    flags.add_option("SECOND", second, "");
    flags.add_option("-sys, --system TEXT", system, "");
    flags.add_option("--image FILE", images, "");
    flags.parse({"--image=a=b", "-5 degrees", "-sys", "--help", "--image", "", "--image", "[c,d]", "--", "--image"});
    EXPECT_EQ(system, "--help");
    EXPECT_EQ(first, "-5 degrees");
    EXPECT_EQ(second, "--image");
    EXPECT_THAT(images, ElementsAre("a=b", "", "[c,d]"));
}

TEST_F(FlagsTest, ParsesSpeculativeDecodingFlags) {
    std::string notice;
    const ServiceOptions options = resolve_options(
        "-m vl.gguf --mmproj mm.gguf -md draft.gguf --spec-type draft-dspark --spec-draft-n-max 8 "
        "--spec-draft-n-min 2 --draft-p-min 0.25 --spec-fixed -fa on -ngl 99 -c 8192",
        &notice);
    EXPECT_EQ(options.files.model, "vl.gguf");
    EXPECT_EQ(options.files.mmproj, "mm.gguf");
    EXPECT_EQ(options.files.drafter, "draft.gguf");
    EXPECT_EQ(options.engine.context_length, 8192);
    const SpeculationOptions& speculation = options.engine.speculation;
    EXPECT_TRUE(speculation.is_enabled && speculation.is_fixed);
    EXPECT_EQ(speculation.max_draft_tokens, 8);
    EXPECT_EQ(speculation.min_draft_tokens, 2);
    EXPECT_EQ(speculation.min_confidence, 0.25F);
    EXPECT_EQ(notice, "note: accepted without effect: -fa");
}

TEST_F(FlagsTest, MapsGpuLayersToGpuPolicy) {
    EXPECT_EQ(resolve_options("-m a").engine.gpu, GpuPolicy::Never);
    EXPECT_EQ(resolve_options("-m a -ngl 0").engine.gpu, GpuPolicy::Never);
    EXPECT_EQ(resolve_options("-m a -ngl 99").engine.gpu, GpuPolicy::Always);
    EXPECT_EQ(resolve_options("-m a --n-gpu-layers all").engine.gpu, GpuPolicy::Always);
    EXPECT_EQ(resolve_options("-m a -ngl auto").engine.gpu, GpuPolicy::IfItFits);
    EXPECT_EQ(resolve_options("-m a -ngl -1").engine.gpu, GpuPolicy::IfItFits);
    EXPECT_THROW(resolve_options("-m a -ngl many"), Error);
}

TEST_F(FlagsTest, SpecTypeSelectsDraftMethod) {
    EXPECT_TRUE(resolve_options("-m a").engine.speculation.is_enabled);
    EXPECT_FALSE(resolve_options("-m a --spec-type none").engine.speculation.is_enabled);
    EXPECT_FALSE(resolve_options("-m a --draft-max 0").engine.speculation.is_enabled);
    EXPECT_EQ(resolve_options("-m a -md d --spec-type ngram-mod,draft-dspark").files.drafter, "d");
    const auto parse_drafter_kind = [](const std::string& types) {
        return resolve_options("-m a -md d --spec-type " + types).engine.speculation.drafter_kind;
    };
    EXPECT_EQ(parse_drafter_kind("draft-simple"), DrafterKind::Model);
    EXPECT_EQ(parse_drafter_kind("ngram-mod,draft-dspark"), DrafterKind::Dspark);
    EXPECT_EQ(parse_drafter_kind("draft-simple,draft-dspark"), std::nullopt);
    const ServiceOptions ngram_only = resolve_options("-m a -md d --spec-type ngram-simple");
    EXPECT_TRUE(ngram_only.engine.speculation.is_enabled);
    EXPECT_EQ(ngram_only.files.drafter, "");
}

TEST_F(FlagsTest, AcceptsLlamaServerSyntaxAndSentinelValues) {
    std::string notice;
    const ServiceOptions options = resolve_options(
        "-fa -m a -t -1 -np -1 -n -1 -s -1 --reasoning-budget -1 --ctx_size=64 -b 100 -cram 3 -ctk Q8_0 --temp 1 "
        "--temp 0.5 --no-mmap --no-reasoning-preserve -rea off --quantize q4_0 --mmproj b --no-mmproj",
        &notice);
    EXPECT_EQ(options.engine.thread_count, 0);
    EXPECT_EQ(options.engine.max_sequences, 0);
    EXPECT_FALSE(options.max_tokens || options.seed || options.reasoning.budget_tokens);
    EXPECT_EQ(options.engine.context_length, 64);
    EXPECT_EQ(options.engine.get_max_batch_tokens(), 100);
    EXPECT_EQ(options.engine.max_cache_bytes, 3 << 20);
    EXPECT_EQ(options.engine.key_type, BlockType::Q8_0);
    EXPECT_EQ(options.engine.value_type, BlockType::F16);
    EXPECT_EQ(options.sampling.temperature, 0.5F);
    EXPECT_EQ(options.reasoning.preserve, false);
    EXPECT_FALSE(options.reasoning.is_enabled);
    EXPECT_EQ(options.files.quantize, BlockType::Q4_0);
    EXPECT_EQ(options.files.mmproj, "");
    EXPECT_EQ(notice, "note: accepted without effect: --no-mmap, -fa");
    EXPECT_EQ(resolve_options("-m a -b 2048").engine.get_max_batch_tokens(), 512);
    EXPECT_EQ(resolve_options("-m a").engine.get_max_batch_tokens(2048), 2048);
    EXPECT_EQ(resolve_options("-m a -b 1024").engine.get_max_batch_tokens(2048), 1024);
}

TEST_F(FlagsTest, CommandLineOverridesEnvironment) {
    set_env("LLAMA_ARG_HF_REPO", "owner/name");
    set_env("LLAMA_ARG_CTX_SIZE", "64");
    set_env("LLAMA_ARG_THREADS", "3\r");
    set_env("LLAMA_ARG_N_PARALLEL", "");
    set_env("LLAMA_ARG_UBATCH", "\r");
    set_env("LLAMA_ARG_MMPROJ", "b\r");
    set_env("LLAMA_ARG_NO_MMPROJ_AUTO", "1");
    const ServiceOptions options = resolve_options("-m a -c 32");
    EXPECT_EQ(options.files.model, "a");
    EXPECT_EQ(options.engine.context_length, 32);
    EXPECT_EQ(options.engine.thread_count, 3);
    EXPECT_FALSE(options.files.load_vision);
    EXPECT_EQ(resolve_options("-m a --mmproj-auto").files.mmproj, "b");
}

TEST_F(FlagsTest, ReadsSamplingParametersFromEnvironment) {
    set_env("LLAMA_ARG_TEMPERATURE", "0.125");
    set_env("LLAMA_ARG_TOP_P", "0.25");
    set_env("LLAMA_ARG_MIN_P", "0.5");
    set_env("LLAMA_ARG_REPEAT_PENALTY", "2");
    set_env("LLAMA_ARG_PRESENCE_PENALTY", "3");
    set_env("LLAMA_ARG_FREQUENCY_PENALTY", "4");
    const SamplingOverrides sampling = resolve_options("-m a").sampling;
    EXPECT_THAT((std::vector{sampling.temperature, sampling.top_p, sampling.min_p, sampling.repeat_penalty,
                             sampling.presence_penalty, sampling.frequency_penalty}),
                ElementsAre(0.125F, 0.25F, 0.5F, 2.0F, 3.0F, 4.0F));
}

TEST_F(FlagsTest, CommandLineOverridesEnvironmentOfExcludedFlag) {
    set_env("LLAMA_ARG_CHAT_TEMPLATE_FILE", "absent.jinja");
    EXPECT_EQ(resolve_options("-m a --chat-template {{1}}").chat_template, "{{1}}");
}

TEST_F(FlagsTest, MergesRepeatedChatTemplateKwargs) {
    EXPECT_EQ(resolve_options(R"(-m a --chat-template-kwargs {"a":1,"b":1} --chat-template-kwargs {"b":2})")
                  .chat_template_kwargs,
              R"({"a":1,"b":2})");
}

TEST_F(FlagsTest, ErrorNamesEnvironmentVariable) {
    set_env("LLAMA_ARG_REUSE_PORT", "false");
    EXPECT_NO_THROW(resolve_options("-m a"));
    set_env("LLAMA_ARG_REUSE_PORT", "1");
    EXPECT_THAT([] { resolve_options("-m a"); },
                ThrowsMessage<Error>(HasSubstr("LLAMA_ARG_REUSE_PORT: not supported")));
}

TEST_F(FlagsTest, AcceptsUnsupportedFlagsWhenValueDisablesFeature) {
    std::string notice;
    resolve_options(
        "-m a --mirostat 0 --rope-scale 1.0 --rope-scaling none --dynatemp-range 0.0 --jinja --no-context-shift",
        &notice);
    EXPECT_EQ(notice, "");
}

TEST_F(FlagsTest, ParsesSamplerSequenceAndClearsDryBreakers) {
    const SamplingOverrides sampling = resolve_options("-m a --sampling-seq tk --dry-sequence-breaker none").sampling;
    EXPECT_EQ(sampling.order, (SamplerOrder{SamplerKind::Temperature, SamplerKind::TopK}));
    EXPECT_THAT(sampling.dry.breakers, ElementsAre());
}

TEST_F(FlagsTest, ReportsSpecificErrorForInvalidArguments) {
    const std::pair<const char*, const char*> cases[] = {
        {"", "no model"},
        {"-m", "-m needs a value"},
        {"-m a b", "unexpected argument 'b'"},
        {"-mx a", "unknown flag -mx"},
        {"-m a -hf o/n", "-m and -hf both name a model"},
        {"-m a --model b", "--model takes one value, but got both 'a' and 'b'"},
        {"-m a --grammar x --grammar y", "--grammar takes one value"},
        {"-m a --grammar x -j {}", "-j and --grammar cannot both be applied"},
        {"-m a --samplers top_k --sampler-seq t", "--samplers and --sampler-seq cannot both be applied"},
        {"-m a --dry-base 0.5", "--dry-base: expected a number from 1"},
        {"-m a -hff f", "--hf-file needs a repository"},
        {"-m a -c 8k", "-c: expected a number, got '8k'"},
        {"-m a -c 1.5", "-c: expected an integer"},
        {"-m a -c -5", "-c: expected a number from 0 to 16777216, got -5"},
        {"-m a --top-k 99999999999", "--top-k: 99999999999 is out of range"},
        {"-m a --temp 0,5", "--temp: expected a number, got '0,5'"},
        {"-m a --temp nan", "--temp: expected a number"},
        {"-m a --samplers top_k;topk", "--samplers: samplers may contain top_k only once"},
        {"-m a --spec-fixed=off", "--spec-fixed takes no value"},
        {"-m a -ctv q6_k", "-ctv: expected one of f32, f16, bf16, q8_0"},
        {"-m a --spec-type draft-eagle3", "draft-eagle3 is not supported"},
        {"-m a --spec-type draft-dspark", "needs a drafter"},
        {"-m a --spec-type draft-simple", "draft-simple needs a drafter"},
        {"-m a --chat-template chatml", "--chat-template: expected a Jinja template"},
        {"-m a --lora-scaled x:1e9", "--lora-scaled: the scale is"},
        {"-m a --control-vector x", "--control-vector: not supported"},
        {"-m a --reverse-prompt x", "--reverse-prompt: not supported"},
        {"-m a --mirostat 2", "--mirostat: not supported with a value other than 0"},
        {"-m a --rope-freq-base 1e6", "--rope-freq-base: not supported"},
        {"-m a --context-shift", "--context-shift: not supported"},
        {"-m a --no-jinja", "--no-jinja: not supported"},
        {"-m a --ssl-key-file k", "--ssl-key-file: not supported"},
    };
    for (const auto& test_case : cases) {
        EXPECT_THAT([&] { resolve_options(test_case.first); }, ThrowsMessage<Error>(HasSubstr(test_case.second)))
            << test_case.first;
    }
}

TEST(ConsoleTest, EscapesLineSeparatorsInLogLine) {
    EXPECT_EQ(escape_log_line("a\n\r\u0085\u2028\tb"), "a\\x0a\\x0d\\x85\\u2028\tb");
}

TEST(ConsoleTest, EscapesControlCharacters) {
    EXPECT_EQ(escape_control_chars("é\t\x1b[2J\r\n\xc2\x9b\xff"), "é\t\\x1b[2J\\x0d\n\\x9b\uFFFD");
}

}  // namespace
}  // namespace runnel
