#include <cstdio>

#include "base/os/streams.h"
#include "cli/line_editor.h"

namespace runnel {

struct LineEditor::State {
    // Prefer stderr for the prompt, so that stdout can be redirected.
    FILE* output = os::is_terminal(stderr) ? stderr : stdout;
};

const char* const LineEditor::eof_keys = "Ctrl-Z with Enter";

LineEditor::LineEditor() : state_(std::make_unique<State>()) {}

LineEditor::~LineEditor() = default;

LineEditor::ReadStatus LineEditor::read_line(const std::string& prompt, std::string& line) {
    constexpr char control_d = 0x04;
    constexpr char control_z = 0x1A;
    os::write_text(state_->output, prompt);
    const std::optional<std::string> input = os::read_console_line();
    if (!input) {
        os::write_text(state_->output, "\n");
        return ReadStatus::Interrupted;
    }
    if (input->starts_with(control_z) || input->starts_with(control_d)) return ReadStatus::EndOfInput;
    line = *input;
    return ReadStatus::Line;
}

}  // namespace runnel
