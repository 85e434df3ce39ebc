#include <algorithm>
#include <cstdio>
#include <exception>
#include <format>
#include <new>
#include <system_error>

#include "base/error.h"
#include "base/os/streams.h"
#include "cli/commands.h"
#include "frontend/console.h"

namespace runnel {
namespace {

struct Command {
    std::string_view name;
    int (*run)(const Arguments&);
    std::string_view summary;
};

constexpr Command commands[] = {
    {"run", execute_run_command, "generate a response to a prompt, or chat in the terminal"},
    {"serve", execute_serve_command, "start an OpenAI- and llama-server-compatible HTTP server"},
    {"batch", execute_batch_command, "run a JSONL file of requests in OpenAI's Batch API format"},
    {"embed", execute_embed_command, "compute an embedding for each line of text"},
    {"pull", execute_pull_command, "download a model from Hugging Face"},
    {"list", execute_list_command, "list the downloaded models and their sizes"},
    {"inspect", execute_inspect_command, "print a model's properties and validate its files"},
    {"convert", execute_convert_command, "convert a Hugging Face model or a LoRA fine-tune to GGUF"},
    {"quantize", execute_quantize_command, "quantize a GGUF model"},
    {"bench", execute_bench_command, "measure prefill and decode throughput"},
    {"perplexity", execute_perplexity_command, "measure perplexity and KL divergence"},
    {"completion", execute_completion_command, "print a shell completion script"},
};

std::string format_usage() {
    std::string text =
        "Runnel runs Liquid AI's LFM2, LFM2.5 and LFM3 models.\nUsage: runnel COMMAND [OPTIONS]\n\nCommands:\n";
    for (const Command& command : commands) text += std::format("  {:<12}{}\n", command.name, command.summary);
    return text +
           "\nTry `runnel run \"Why is the sky blue?\"`.\n"
           "`runnel COMMAND --help` lists a command's options, and `runnel --version` prints the version.\n";
}

int dispatch_command(Arguments args) {
    if (args.size() > 1 && args[0] == completion_flag) {
        if (args.size() == 2 || args[1] == "help") {
            for (const Command& command : commands) {
                if (command.name.starts_with(args.back())) write_output(std::format("{}\n", command.name));
            }
            return 0;
        }
        std::swap(args[0], args[1]);  // the command's Flags handle completion_flag
    }
    if (args.size() > 1 && args[0] == "help") args = {args[1], "--help"};
    if (args.empty() || args[0] == "help" || args[0] == "--help" || args[0] == "-h") {
        write_output(format_usage());
        return 0;
    }
    if (args[0] == "--version" || (args.size() == 2 && args[1] == "--version")) {
        write_output("runnel " RUNNEL_VERSION "\n");
        return 0;
    }
    for (const Command& command : commands) {
        if (command.name != args[0]) continue;
        const int status = command.run({args.begin() + 1, args.end()});
        write_output("");  // flushes stdout and reports any write error
        return status;
    }
    if (args[0].starts_with('-')) throw_error("the command comes first, as in `runnel serve {} ...`", args[0]);
    throw_error("unknown command '{}'; see `runnel --help`", args[0]);
}

int report_error(std::string message) {
    std::replace(message.begin(), message.end(), '\n', ' ');
    log_line("runnel: " + message);
    return 1;
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) {
    runnel::os::configure_streams();
    try {
        return runnel::dispatch_command({argv + std::min(argc, 1), argv + argc});
    } catch (const runnel::HelpShown&) {
        return 0;
    } catch (const runnel::OutputClosed&) {
        return 0;
    } catch (const std::bad_alloc&) {
        std::fputs("runnel: out of memory; try a smaller model, a smaller quantization or a shorter input\n", stderr);
        return 1;
    } catch (const std::system_error& error) {
        return error.code() == std::errc::broken_pipe ? 0 : runnel::report_error(error.what());
    } catch (const std::exception& error) {
        return runnel::report_error(error.what());
    }
}
