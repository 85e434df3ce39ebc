#pragma once

#include "frontend/flags.h"

namespace runnel {

// Each command is defined in NAME_command.cpp and listed in main.cpp. It receives the arguments after the command name
// and returns the exit status. Results go to stdout and all other output to stderr. On failure it throws Error, which
// main() prints as one line before it exits with status 1.

int execute_run_command(const Arguments& arguments);
int execute_serve_command(const Arguments& arguments);
int execute_batch_command(const Arguments& arguments);
int execute_embed_command(const Arguments& arguments);
int execute_pull_command(const Arguments& arguments);
int execute_list_command(const Arguments& arguments);
int execute_inspect_command(const Arguments& arguments);
int execute_convert_command(const Arguments& arguments);
int execute_quantize_command(const Arguments& arguments);
int execute_bench_command(const Arguments& arguments);
int execute_perplexity_command(const Arguments& arguments);
int execute_completion_command(const Arguments& arguments);

}  // namespace runnel
