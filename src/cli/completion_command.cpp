#include "cli/commands.h"
#include "frontend/console.h"

namespace runnel {
namespace {

// The build embeds these scripts from completions/.
constexpr char bash_script[] =
#include "bash_completion.inc"
    ;
constexpr char zsh_script[] =
#include "zsh_completion.inc"
    ;
constexpr char fish_script[] =
#include "fish_completion.inc"
    ;

}  // namespace

int execute_completion_command(const Arguments& arguments) {
    Flags flags("completion", "Print a shell completion script for runnel's commands, flags and cached models.");
    std::string shell;
    flags.add_option("SHELL", shell, "bash, zsh or fish").set_required().set_choices({"bash", "zsh", "fish"});
    flags.parse(arguments);

    write_output(shell == "bash" ? bash_script : shell == "zsh" ? zsh_script : fish_script);
    return 0;
}

}  // namespace runnel
